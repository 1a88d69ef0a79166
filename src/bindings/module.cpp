#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "base/error.h"
#include "base/progress.h"
#include "base/stop_signal.h"
#include "bindings/python_host.h"
#include "commands/commands.h"
#include "report/run_summary.h"

namespace onefold {
namespace {

namespace py = pybind11;

[[noreturn]] void raise_in_python(const char* type, const py::object& argument) {
  py::set_error(py::module_::import("onefold.errors").attr(type), argument);
  throw py::error_already_set();
}

// A message may quote a user's broken UTF-8.
py::object message_of(const std::exception& error) {
  return py::bytes(error.what()).attr("decode")("utf-8", "replace");
}

std::string summary_of(const std::string& folder, const std::string& options, bool has_ended) {
  const py::gil_scoped_release without_gil;
  return to_text(summarize_run(folder, Json::parse(options), has_ended));
}

void run(const Arguments& arguments, py::object python_host) {
  const ascend::RuntimeScope with_npus(wrap_ascend_runtime(python_host.attr("ascend")));
  const HostGraphsScope with_graphs(wrap_graphs(python_host));
  const std::unique_ptr<Host> host = wrap_host(std::move(python_host));
  try {
    const py::gil_scoped_release without_gil;
    run_command_line(arguments, *host);
  } catch (const Refusal& error) {
    raise_in_python("RefusedError", message_of(error));
  } catch (const PeerLost& error) {
    raise_in_python("PeerLostError", message_of(error));
  } catch (const Failure& error) {
    raise_in_python("FailedError", message_of(error));
  } catch (const Interrupted& stop) {
    raise_in_python("Interrupted", py::int_(stop.signal));
  }
}

}  // namespace
}  // namespace onefold

PYBIND11_MODULE(_core, module) {
  module.def("run", &onefold::run);
  module.def("summarize_run", &onefold::summary_of);
  module.def("received_signal", &onefold::received_signal);
  module.def("request_stop", &onefold::request_stop);
  module.def("requested_stop", &onefold::requested_stop);
  module.def("progress_count", &onefold::progress_count);
}
