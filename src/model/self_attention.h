#pragma once

#include "model/norm.h"

namespace onefold {

// Divided among a tensor group by heads.
class SelfAttention final : public Branch {
 public:
  SelfAttention(const Blueprint& blueprint, const std::string& module, const LayerSpec& layer);
  static Cost cost(const ModelSpec& spec, const AttentionSpec& attention, const Sharding& sharding);
  Tensor operator()(const Tensor& input, const Pass& pass) const override;

 private:
  LayerSpec layer_;
  Linear query_key_value_;
  Linear output_;
  std::optional<RmsNorm> query_norm_;
  std::optional<RmsNorm> key_norm_;
};

}  // namespace onefold
