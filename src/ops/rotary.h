#pragma once

#include "base/tensor.h"

namespace onefold::ops {

// Each [tokens, 1, turning dimensions]. The second half repeats the first.
struct RotaryAngles {
  Tensor cos;
  Tensor sin;
};

// positions [tokens], or [tokens, pairs]; frequencies [pairs], fp32. YaRN multiplies both results by a
// `factor`.
RotaryAngles rotary_angles(const Tensor& positions, const Tensor& frequencies, DType dtype,
                           double factor = 1);

// input [tokens, heads, head size]. Dimension i turns with dimension i + pairs; any beyond those stay.
Tensor rotary(const Tensor& input, const RotaryAngles& angles);
// The same with no kernel, and with angles in fp32.
Tensor rotary_in_fp32(const Tensor& input, const RotaryAngles& angles);
// Not differentiable.
Tensor rotary_reference(const Tensor& input, const Tensor& cos, const Tensor& sin);

}  // namespace onefold::ops
