#pragma once

#include "ops/autograd.h"

namespace onefold::ops {

// input [tokens, hidden], weight [experts, hidden] -> [tokens, experts]. In fp32, since bf16 logits tie
// often.
Tensor router_logits(const Tensor& input, const Weight& weight);
Tensor router_logits_reference(const Tensor& input, const Tensor& weight);

}  // namespace onefold::ops
