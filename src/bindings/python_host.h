#pragma once

#include <pybind11/pybind11.h>

#include "commands/host.h"

namespace onefold {

// Forwards to an onefold.host.Host. The engine runs without the GIL, and each call here takes it.
std::unique_ptr<Host> wrap_host(pybind11::object host);

}  // namespace onefold
