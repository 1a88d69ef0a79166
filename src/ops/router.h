#pragma once

#include "device/sigmoid_rule.h"
#include "ops/autograd.h"

namespace onefold::ops {

// input [tokens, hidden], weight [experts, hidden] -> [tokens, experts]. In fp32, since bf16 logits tie
// often.
Tensor router_logits(const Tensor& input, const Weight& weight);
Tensor router_logits_reference(const Tensor& input, const Tensor& weight);

// scores [tokens, experts] -> [tokens, count], int64, the best first. Of equal ones the lowest wins.
Tensor best_of(const Tensor& scores, int64_t count);
// The same under the rule, from the logits' sigmoids and bias [experts].
Tensor best_of(const Tensor& scores, const Tensor& bias, int64_t count, const SigmoidRule& rule);
// From the scores of the chosen, [tokens, count].
Tensor sigmoid_weights(const Tensor& chosen, bool normalizes, const SigmoidRule& rule);

}  // namespace onefold::ops
