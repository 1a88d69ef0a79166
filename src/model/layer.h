#pragma once

#include "model/linear.h"
#include "model/sequence_state.h"
#include "ops/rotary.h"

namespace onefold {

// What every layer is built from.
struct Blueprint {
  Linear linear(const std::vector<Projection>& projections) const { return {parameters, projections, lora}; }

  const ModelSpec& spec;
  const std::optional<LoraSpec>& lora;
  Parameters& parameters;
};

// What every layer sees of one forward pass.
struct Pass {
  SequenceState* state;
  ops::TokenSplit tokens;
  ops::RotaryAngles angles;
  AdapterUse adapters;
};

// One of a block's two residual branches: [own tokens, hidden] -> [own tokens, hidden].
class Branch {
 public:
  Branch() = default;
  virtual ~Branch() = default;
  Branch(const Branch&) = delete;
  Branch& operator=(const Branch&) = delete;

  virtual Tensor operator()(const Tensor& input, const Pass& pass) const = 0;
};

}  // namespace onefold
