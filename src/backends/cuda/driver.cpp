#include "backends/cuda/driver.h"

#include <dlfcn.h>

#include "base/error.h"

namespace onefold::cuda {

void* driver_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) fail("the CUDA driver, libcuda.so.1, did not load; check nvidia-smi");
  void* function = dlsym(library, name);
  if (function == nullptr) fail("the CUDA driver has no {}; install a newer one", name);
  return function;
}

void check_driver_status(const char* name, int status) {
  if (status == 0) return;
  const char* error = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(driver_function("cuGetErrorName"))(status, &error);
  fail("the CUDA driver failed in {} with {} ({}); check nvidia-smi", name,
       error == nullptr ? "an unknown error" : error, status);
}

}  // namespace onefold::cuda
