#include "checkpoint/pieces.h"

#include "base/error.h"

namespace onefold {

Tensor read_region(const std::vector<Piece>& pieces, const Region& region) {
  Tensor result;
  int64_t missing = region.size();
  for (const auto& [files, name, held] : pieces) {
    const int64_t lacking = std::ssize(region.slices) - std::ssize(files->info(name).shape);
    for (const auto& [shape, in_region, in_piece] : overlaps(region, held)) {
      Tensor box = files
                       ->read(name, {in_piece.begin() + lacking, in_piece.end()},
                              {shape.begin() + lacking, shape.end()})
                       .view(shape);
      if (box.numel() == region.size()) return box;
      if (!result.defined()) result = at::empty(region.shape(), at::kFloat);
      box_of(result, in_region, shape).copy_(box);
      missing -= box.numel();
    }
  }
  if (missing != 0)
    refuse("the stored pieces do not make up {}; use another checkpoint",
           pieces.empty() ? "a tensor" : pieces[0].name);
  return result;
}

}  // namespace onefold
