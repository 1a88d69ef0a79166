#pragma once

#include "checkpoint/safetensors.h"

namespace onefold {

// A tensor in a file that holds `region` of some larger one. It may lack leading dimensions of extent 1.
struct Piece {
  std::shared_ptr<const TensorFiles> files;
  std::string name;
  Region region;
};

// Reads only the bytes that `region` needs, from the pieces that tile it.
Tensor read_region(const std::vector<Piece>& pieces, const Region& region);

}  // namespace onefold
