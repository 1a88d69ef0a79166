#pragma once

// The CUDA driver, found by name at run time, so that nothing links against a toolkit.

namespace onefold::cuda {

void* driver_function(const char* name);
void check_driver_status(const char* name, int status);

// The arguments must have exactly the widths that the driver declares. Handles are void*.
template <typename... Args>
void call_driver(const char* name, Args... args) {
  check_driver_status(name, reinterpret_cast<int (*)(Args...)>(driver_function(name))(args...));
}

}  // namespace onefold::cuda
