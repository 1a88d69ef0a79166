#pragma once

#include "backends/cuda/launch.h"
#include "device/kernels.h"

namespace onefold::cuda {

// Puts our own kernels in the table. A build without nvcc has none, and returns it unchanged.
Kernels with_own_kernels(Kernels kernels);
// The same, with every launch in this process going to `launcher` from now on.
Kernels with_own_kernels(Kernels kernels, Launcher launcher);

}  // namespace onefold::cuda
