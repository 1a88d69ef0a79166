#pragma once

#include "model/cost.h"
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
  // What a branch gets -> all tokens of its tensor group. And back, from this rank's term of a sum.
  Tensor gathered(const Tensor& input) const {
    return step != nullptr ? step->own(input) : ops::gather_tokens(input, tokens);
  }
  Tensor summed(const Tensor& partial) const {
    return step != nullptr ? step->sum_of_own(partial) : ops::sum_and_scatter_tokens(partial, tokens);
  }

  SequenceState* state;
  ops::TokenSplit tokens;
  ops::RotaryAngles angles;
  AdapterUse adapters;
  const ops::EngineRows* step = nullptr;  // in a decode step, instead of `tokens`
};

// One of a block's two residual branches, from and to [own tokens, hidden], or in a decode step [all rows,
// hidden]. Each kind also has a static cost().
class Branch : public Interface {
 public:
  virtual Tensor operator()(const Tensor& input, const Pass& pass) const = 0;
};

}  // namespace onefold
