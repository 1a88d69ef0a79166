#pragma once

#include "ops/autograd.h"

namespace onefold::ops {

// Each normalises the last dimension of `input` in fp32. weight [last dimension].

// Then rounds, and multiplies by the weight.
Tensor rms_norm(const Tensor& input, const Weight& weight, double epsilon);
// Then multiplies by 1 + weight, and rounds.
Tensor zero_centered_rms_norm(const Tensor& input, const Weight& weight, double epsilon);
// Then multiplies by the weight and by silu(gate), which has the input's shape, and rounds.
Tensor gated_rms_norm(const Tensor& input, const Tensor& gate, const Weight& weight, double epsilon);

Tensor rms_norm_reference(const Tensor& input, const Tensor& weight, double epsilon);

}  // namespace onefold::ops
