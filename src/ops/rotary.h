#pragma once

#include "base/tensor.h"

namespace onefold::ops {

struct RotaryAngles {
  Tensor cos;  // [tokens, 1, head size / 2]
  Tensor sin;
};

// positions [tokens]; frequencies [head size / 2], fp32.
RotaryAngles rotary_angles(const Tensor& positions, const Tensor& frequencies, DType dtype);

// input [tokens, heads, head size]. Dimension i turns with dimension i + head size / 2.
Tensor rotary(const Tensor& input, const RotaryAngles& angles);

}  // namespace onefold::ops
