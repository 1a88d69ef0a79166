#pragma once

#include "ops/autograd.h"

namespace onefold::ops {

// Normalises the last dimension of `input` in fp32, then multiplies by weight [last dimension].
Tensor rms_norm(const Tensor& input, const Weight& weight, double epsilon);
Tensor rms_norm_reference(const Tensor& input, const Tensor& weight, double epsilon);

}  // namespace onefold::ops
