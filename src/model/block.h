#pragma once

#include "model/norm.h"

namespace onefold {

// [own tokens, hidden] -> [own tokens, hidden]
class Block {
 public:
  Block(const Blueprint& blueprint, int64_t layer);
  static Cost cost(const ModelSpec& spec, const LayerSpec& layer, const Sharding& sharding);
  Tensor operator()(const Tensor& input, const Pass& pass) const;
  void decode(Residual& residual, const Pass& pass) const;
  int64_t layer() const { return layer_; }

 private:
  int64_t layer_;
  RmsNorm mixer_norm_;
  std::unique_ptr<Branch> mixer_;
  RmsNorm feed_forward_norm_;
  std::unique_ptr<Branch> feed_forward_;
};

}  // namespace onefold
