#pragma once

// The ops of a decode step, which has one token per row. They have no gradient, their shapes do not depend on
// any value, and none waits for the device while there are graphs. `slots` [rows] are distinct, but for rows
// that pad the step.

#include "device/sigmoid_rule.h"
#include "device/step_inputs.h"

namespace onefold::ops {

// Each [rows, hidden] -> their sum, rounded, and its norm.
Tensors add_norm(const Tensor& residual, const Tensor& branch, const NormWeight& norm);
Tensors add_norm_reference(const Tensor& residual, const Tensor& branch, const NormWeight& norm);

// Norms and turns the queries and keys, and puts the keys and values at `slots`, which count tokens through
// the pages. -> the queries, dense.
Tensor store_keys(const AttentionInputs& inputs, const KvPages& pages, const Tensor& slots);
Tensor store_keys_reference(const AttentionInputs& inputs, const KvPages& pages, const Tensor& slots);

// The same for latent attention, whose key and latent [rows, 1, size] are ready.
void store_latents(const Tensor& key, const Tensor& latent, const KvPages& pages, const Tensor& slots);

// causal_conv for one token. input [rows, channels]; weight [channels, 1, width]; windows [all slots,
// width - 1, channels], the oldest input first, which move on by one. -> [rows, channels], dense.
Tensor conv_step(const Tensor& input, const Tensor& weight, const Tensor& windows, const Tensor& slots);
Tensor conv_step_reference(const Tensor& input, const Tensor& weight, const Tensor& windows,
                           const Tensor& slots);

// delta_rule for one token. states [all slots, heads, value size, key size], fp32, are updated. -> [rows,
// heads, value size], dense. A state is its lines there, each times one of `scales` [all slots, heads, value
// size]. Those are 1 when a sequence begins to decode, and only scaled_delta_step changes them.
Tensor delta_step(const DeltaProjections& inputs, const Tensor& states, const Tensor& scales,
                  const Tensor& slots);
Tensor delta_step_reference(const DeltaProjections& inputs, const Tensor& states, const Tensor& slots);

// input [rows, hidden], router [experts, hidden]. The logits are fp32, and of equal ones the lowest expert
// wins. The weights are a softmax over all experts or, if it `normalizes`, over the chosen ones.
ExpertChoice choose_experts(const Tensor& input, const Tensor& router, int64_t per_token, bool normalizes);
ExpertChoice choose_experts_reference(const Tensor& input, const Tensor& router, int64_t per_token,
                                      bool normalizes);

// The same under a sigmoid router's rule. logits [rows, experts] and bias [experts] are fp32.
ExpertChoice choose_by_sigmoid(const Tensor& logits, const Tensor& bias, int64_t per_token, bool normalizes,
                               const SigmoidRule& rule);
ExpertChoice choose_by_sigmoid_reference(const Tensor& logits, const Tensor& bias, int64_t per_token,
                                         bool normalizes, const SigmoidRule& rule);

// The weighted sum of those of each row's experts that are in the range. [rows, hidden] -> the same.
Tensor run_experts(const Tensor& input, const ExpertChoice& choice, const ExpertRange& range);
// Runs every expert on every row.
Tensor run_experts_reference(const Tensor& input, const ExpertChoice& choice, const ExpertRange& range);

}  // namespace onefold::ops
