#pragma once

#include "model/layer.h"

namespace onefold {

// Gated DeltaNet: a short convolution, then a state of fixed size in place of attention. Divided among a
// tensor group by heads.
class DeltaNet final : public Branch {
 public:
  DeltaNet(const Blueprint& blueprint, const std::string& module, const LayerSpec& layer);
  static Cost cost(const ModelSpec& spec, const Sharding& sharding);
  Tensor operator()(const Tensor& input, const Pass& pass) const override;

 private:
  // The channels, the gate, beta's logits and the time steps.
  Tensors project(const Tensor& tokens, const AdapterUse& adapters) const;

  LayerSpec layer_;
  DeltaNetSpec sizes_;
  double epsilon_;
  Linear inputs_;
  ops::Weight conv_;
  ops::Weight log_decay_rate_;
  ops::Weight time_step_bias_;
  ops::Weight norm_;
  Linear output_;
};

}  // namespace onefold
