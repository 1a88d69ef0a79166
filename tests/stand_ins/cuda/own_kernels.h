#pragma once

#include "driver/streams.h"

namespace stand_in::cuda {

// Runs one of our kernels in the emulator, on a copy of its parameter as it is now.
Task own_kernel_task(const std::string& name, const void* parameter, int64_t blocks, int64_t shared_bytes);

}  // namespace stand_in::cuda
