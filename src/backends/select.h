#pragma once

#include <optional>

#include "device/backend.h"

namespace onefold {

struct BackendRequest {
  std::string device = "auto";
  std::optional<DType> dtype;  // else the device's default
  int64_t head_size = 0;       // fused attention supports only some
};

std::unique_ptr<Backend> select_backend(const BackendRequest& request);

}  // namespace onefold
