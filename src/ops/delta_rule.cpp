#include "ops/delta_rule.h"

#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

#include "device/backend.h"

namespace onefold::ops {

DeltaInputs activated(const DeltaProjections& x) {
  const Tensor time_step = at::softplus(x.time_step.to(at::kFloat) + x.time_step_bias);
  return {x.query, x.key, x.value, -x.log_decay_rate.exp() * time_step, x.beta_logit.sigmoid()};
}

Tensor delta_rule(const DeltaInputs& inputs, const ChunkLayout& layout, const Tensor& states) {
  return backend().kernels().delta_rule.or_else(delta_rule_by_chunks)(inputs, layout, states);
}

Tensor delta_rule_reference(const DeltaInputs& inputs, const Offsets& offsets, const Shape& parents,
                            const Tensor& states) {
  const int64_t heads = inputs.value.size(1);
  const int64_t key_size = inputs.key.size(2);
  // By token, [heads, 1, size].
  const auto rows = [&](const Tensor& x) {
    return x.to(at::kFloat).reshape({x.size(0), heads, 1, -1}).unbind();
  };
  const auto unit = [&](const Tensor& vectors) {
    const Tensor wide = vectors.to(at::kFloat).repeat_interleave(heads / vectors.size(1), 1);
    return wide * (wide.square().sum(2, /*keepdim=*/true) + kUnitLengthEpsilon).rsqrt();
  };
  const Tensors query = rows(unit(inputs.query) / std::sqrt(static_cast<double>(key_size)));
  const Tensors key = rows(unit(inputs.key));
  const Tensors value = rows(inputs.value);
  const Tensors log_decay = rows(inputs.log_decay);
  const Tensors beta = rows(inputs.beta);

  Tensors outputs;
  Tensors last_states;
  for (int64_t sequence = 0; sequence < offsets.sequences(); ++sequence) {
    Tensor state =
        states.defined() ? states[sequence] : value[0].new_zeros({heads, key_size, value[0].size(2)});
    if (!parents.empty() && parents[sequence] >= 0) state = last_states[parents[sequence]];
    for (int64_t i = offsets.begin(sequence); i < offsets.end(sequence); ++i) {
      state = state * log_decay[i].exp();
      state = state.addcmul(key[i].mT(), (value[i] - key[i].bmm(state)) * beta[i]);
      outputs.push_back(query[i].bmm(state).squeeze(1));
    }
    last_states.push_back(state);
  }
  if (states.defined()) states.copy_(at::stack(last_states));
  return at::stack(outputs).to(inputs.value.scalar_type());
}

}  // namespace onefold::ops
