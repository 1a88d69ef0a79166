#pragma once

#include "checkpoint/naming.h"
#include "checkpoint/pieces.h"
#include "checkpoint/pretrained.h"

namespace onefold {

// The weight files of a Hugging Face model, matched with a Decoder's parameters.
class PretrainedWeights {
 public:
  // Refuses a missing tensor, a wrong shape, or a tensor that would be ignored.
  PretrainedWeights(const Pretrained& pretrained, const Decoder& model);

  // Valid while this object lives.
  WeightSource source() const;
  const Naming& naming() const { return naming_; }
  // The tensors that lie outside the decoder, which an export carries over.
  const std::vector<std::string>& carried() const { return carried_; }
  std::vector<TensorSource> carried_tensors() const;

 private:
  std::shared_ptr<const TensorFiles> files_;
  Naming naming_;
  std::map<std::string, std::vector<Piece>> pieces_;
  std::vector<std::string> carried_;
};

// Refuses, naming `source`, unless the tensor is there, as floating point of this shape.
void check_tensor(const TensorFiles& files, const std::string& name, const Shape& shape,
                  const fs::path& source);

}  // namespace onefold
