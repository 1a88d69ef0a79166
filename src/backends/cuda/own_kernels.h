#pragma once

#include "backends/cuda/launch.h"
#include "device/kernels.h"

namespace onefold::cuda {

// Puts those of our own kernels that serve the dtype and the sizes in the table, with every launch in this
// process going to `launcher` from now on. A build without nvcc has no launcher, and returns the table
// unchanged.
Kernels with_own_kernels(Kernels kernels, DType dtype, const KernelSizes& sizes,
                         Launcher launcher = card_launcher());

}  // namespace onefold::cuda
