#pragma once

#include "model/layer.h"

namespace onefold {

// SwiGLU, divided among a tensor group by its width.
class FeedForward final : public Branch {
 public:
  // With a `gate_module`, the output is scaled by the sigmoid of that projection of the input.
  FeedForward(const Blueprint& blueprint, const std::string& module, int64_t width,
              const std::string& gate_module = "");
  static Cost cost(const ModelSpec& spec, int64_t width, const Sharding& sharding) {
    return {.weights = 3 * width * spec.hidden, .divided_bytes = 3 * width * sharding.element_size};
  }
  Tensor operator()(const Tensor& input, const Pass& pass) const override;
  // This rank's term of the output, for tokens that are gathered already; and the same, added to `sum`.
  Tensor term(const Tensor& tokens, const AdapterUse& adapters) const;
  void add_term(const Tensor& sum, const Tensor& tokens, const AdapterUse& adapters) const;

 private:
  Tensor ungated(const Tensor& tokens, const AdapterUse& adapters) const;

  Linear gate_and_up_;
  Linear down_;
  std::optional<Linear> output_gate_;
};

}  // namespace onefold
