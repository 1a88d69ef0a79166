#pragma once

#include "device/step_inputs.h"
#include "ops/autograd.h"

namespace onefold::ops {

// Each normalises the last dimension of `input` in fp32. weight [last dimension].

// Then rounds, and multiplies by the weight; or, zero-centered, multiplies by 1 + weight, and rounds.
Tensor rms_norm(const Tensor& input, const NormWeight& norm);
// Then multiplies by the weight and by silu(gate), which has the input's shape, and rounds.
Tensor gated_rms_norm(const Tensor& input, const Tensor& gate, const Weight& weight, double epsilon);
Tensor gated_rms_norm_reference(const Tensor& input, const Tensor& gate, const Tensor& weight,
                                double epsilon);

// Of the input, the gate and the weight.
Tensors gated_norm_gradients_reference(const Tensor& input, const Tensor& gate, const Tensor& weight,
                                       double epsilon, const Tensor& output_gradient);
Tensor rms_norm_reference(const Tensor& input, const Tensor& weight, double epsilon);

}  // namespace onefold::ops
