#pragma once

#include "base/tensor.h"

namespace onefold::ops {

// bits [..., width], int16 or int32; weights [width], int64 -> their weighted sums [...], int64. The
// arithmetic wraps around, which makes it exact in any order.
Tensor bit_sums(const Tensor& bits, const Tensor& weights);
Tensor bit_sums_reference(const Tensor& bits, const Tensor& weights);

}  // namespace onefold::ops
