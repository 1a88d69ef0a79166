#pragma once

#include "device/recurrent_layout.h"
#include "device/step_inputs.h"

namespace onefold::ops {

DeltaInputs activated(const DeltaProjections& x);

// The gated delta rule, with an fp32 state, and with queries and keys that it normalises:
// S = decay S; S += k (beta (v - S^T k))^T; output S^T q / sqrt(key size). -> [tokens, heads, value size].
// Without `states` [sequences, heads, key size, value size], fp32, every sequence but a branch starts here.
// With them, it goes on from there, they are updated in place, and there is no gradient.
Tensor delta_rule(const DeltaInputs& inputs, const ChunkLayout& layout, const Tensor& states = {});

// The same by batched products, all in fp32. It runs where there is no kernel.
Tensor delta_rule_by_chunks(const DeltaInputs& inputs, const ChunkLayout& layout, const Tensor& states = {});

// Token by token, and differentiated by autograd.
Tensor delta_rule_reference(const DeltaInputs& inputs, const Offsets& offsets, const Shape& parents = {},
                            const Tensor& states = {});

}  // namespace onefold::ops
