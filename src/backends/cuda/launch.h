#pragma once

#include <cstdint>

namespace onefold::cuda {

// Of a kernel in device/kernel_list.h. The grid and the block have one dimension.
struct Launch {
  const char* symbol;
  const void* parameter;
  int64_t blocks;
  int threads;
  int64_t shared_bytes;
};

using Launcher = void (*)(const Launch&);

// Launches on torch's current stream, from any thread, also while that stream is captured. Null in a build
// without nvcc.
Launcher card_launcher();

}  // namespace onefold::cuda
