#pragma once

#include "device/backend.h"

namespace onefold::cuda {

int64_t device_count();
DeviceProfile profile(DType dtype, int64_t index);
std::unique_ptr<Backend> make_backend(const DeviceProfile& profile, int64_t index, const KernelSizes& sizes);

}  // namespace onefold::cuda
