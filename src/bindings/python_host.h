#pragma once

#include <pybind11/pybind11.h>

#include "backends/ascend/runtime.h"
#include "commands/host.h"
#include "device/graph.h"

namespace onefold {

// Forwards to an onefold.host.Host. The engine runs without the GIL, and each call here takes it.
std::unique_ptr<Host> wrap_host(pybind11::object host);

HostGraphsScope::Source wrap_graphs(pybind11::object host);
std::unique_ptr<ascend::Runtime> wrap_ascend_runtime(pybind11::object runtime);

}  // namespace onefold
