#pragma once

#include "device/backend.h"

namespace onefold::cpu {

// Or the container's limit.
int64_t host_memory();
// The ranks on a host share its memory.
DeviceProfile profile(DType dtype, int64_t ranks_on_host, std::optional<int64_t> threads);
std::unique_ptr<Backend> make_backend(const DeviceProfile& profile);

}  // namespace onefold::cpu
