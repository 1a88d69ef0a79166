#pragma once

#include "device/backend.h"

namespace onefold::cpu {

std::unique_ptr<Backend> make_backend(DType dtype);

}  // namespace onefold::cpu
