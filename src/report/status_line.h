#pragma once

#include "base/json.h"

namespace onefold {

// A step's metrics in brief, beginning with `headline`.
std::string status_line(const Json& metrics, const std::string& headline);

}  // namespace onefold
