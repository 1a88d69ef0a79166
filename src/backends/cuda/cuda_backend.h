#pragma once

#include "device/backend.h"

namespace onefold::cuda {

bool is_available();
std::unique_ptr<Backend> make_backend(DType dtype, int64_t head_size);

}  // namespace onefold::cuda
