#pragma once

#include "base/tensor.h"

namespace onefold {

// LibTorch's grouped product. Every row of its operands must be a multiple of 16 bytes.
Tensor grouped_mm(const Tensor& input, const Tensor& matrices, const Tensor& ends);

}  // namespace onefold
