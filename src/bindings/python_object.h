#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "base/json.h"
#include "base/shared_bytes.h"
#include "data/data_file.h"

namespace onefold {

namespace py = pybind11;

// A Python object that can be called and dropped without holding the GIL. JSON crosses as text.
class PythonObject {
 public:
  explicit PythonObject(py::object object) : handle_(object.release()) {}
  ~PythonObject() {
    const PyGILState_STATE state = PyGILState_Ensure();
    handle_.dec_ref();
    PyGILState_Release(state);
  }
  PythonObject(const PythonObject&) = delete;
  PythonObject& operator=(const PythonObject&) = delete;

  template <typename Result = void, typename... Args>
  Result call(const char* method, const Args&... args) const {
    const py::gil_scoped_acquire gil;
    try {
      const py::object result = handle_.attr(method)(to_python(args)...);
      if constexpr (requires { typename Result::element_type; }) {
        return std::make_unique<typename Result::element_type>(result);
      } else if constexpr (std::is_same_v<Result, py::handle>) {
        return result.ptr();  // which its owner keeps alive
      } else if constexpr (std::is_same_v<Result, Json>) {
        return Json::parse(result.cast<std::string>());
      } else if constexpr (!std::is_void_v<Result>) {
        return result.cast<Result>();
      }
    } catch (const py::error_already_set& error) {
      rethrow_as<BadRow>("BadRowError", error);
      rethrow_as<UnknownColumns>("UnknownColumnsError", error);
      rethrow_as<Refusal>("RefusedError", error);
      throw;
    }
  }

  // For a method that returns an object with methods of its own.
  template <typename Wrapper>
  std::unique_ptr<Wrapper> wrap(const char* method, const auto&... args) const {
    return call<std::unique_ptr<Wrapper>>(method, args...);
  }

 private:
  template <typename Error>
  static void rethrow_as(const char* type, const py::error_already_set& error) {
    if (error.matches(py::module_::import("onefold.errors").attr(type)))
      throw Error(py::str(error.value()).cast<std::string>());
  }

  static py::object to_python(const std::string& text) {
    return py::bytes(text).attr("decode")("utf-8", "replace");
  }
  static py::object to_python(const SharedBytes& bytes) { return py::bytes(bytes.view()); }
  static py::object to_python(const Json& value) { return py::str(to_text(value)); }
  static py::object to_python(const std::function<void()>& work) {
    return py::cpp_function(work, py::call_guard<py::gil_scoped_release>());
  }
  static py::object to_python(const auto& value) { return py::cast(value); }

  py::handle handle_;
};

}  // namespace onefold
