#pragma once

#include "device/kernels.h"

namespace onefold::ops {

// One step of PyTorch's AdamW, in place. It may overwrite the gradients.
void adamw(const AdamWTensors& tensors, const AdamWStep& step);
void adamw_reference(const AdamWTensors& tensors, const AdamWStep& step);

}  // namespace onefold::ops
