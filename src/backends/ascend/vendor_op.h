#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include <ATen/core/ivalue.h>

namespace onefold::ascend {

struct NamedArgument {
  std::string_view name;
  c10::IValue value;
};

// Calls one of torch_npu's ops, and returns its results. Their schemas grow from release to release, so the
// arguments are placed by name in the schema that is registered, and the others take its defaults.
std::vector<c10::IValue> call_vendor_op(const char* name, std::initializer_list<NamedArgument> arguments);

inline at::Tensor first_result(const char* name, std::initializer_list<NamedArgument> arguments) {
  return call_vendor_op(name, arguments).front().toTensor();
}

}  // namespace onefold::ascend
