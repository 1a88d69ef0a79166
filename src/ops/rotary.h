#pragma once

#include "base/tensor.h"

namespace onefold::ops {

struct RotaryAngles {
  Tensor cos;  // [tokens, 1, pairs]
  Tensor sin;
};

// positions [tokens]; frequencies [pairs], fp32.
RotaryAngles rotary_angles(const Tensor& positions, const Tensor& frequencies, DType dtype);

// input [tokens, heads, head size]. Dimension i turns with dimension i + pairs; any beyond those stay.
Tensor rotary(const Tensor& input, const RotaryAngles& angles);

}  // namespace onefold::ops
