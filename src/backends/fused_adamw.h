#pragma once

#include "device/kernels.h"

namespace onefold {

// LibTorch's fused AdamW, which has CPU and CUDA kernels.
void fused_adamw(const AdamWTensors& tensors, const AdamWStep& step);

}  // namespace onefold
