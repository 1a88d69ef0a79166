#pragma once

#include <vector>

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "base/numbers.h"

namespace onefold {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using DType = at::ScalarType;

// Host memory to copy to or from `device`. It is pinned, since any other copy waits for the whole stream.
inline Tensor staging_for(at::Device device, at::IntArrayRef shape, DType dtype) {
  return at::empty(shape, at::dtype(dtype).pinned_memory(!device.is_cpu()));
}

template <typename T>
Tensor to_tensor(const std::vector<T>& values, at::Device device) {
  const Tensor host = staging_for(device, {std::ssize(values)}, c10::CppTypeToScalarType<T>::value);
  std::ranges::copy(values, host.data_ptr<T>());
  return host.to(device, host.scalar_type(), /*non_blocking=*/true);
}

// Waits for the device.
template <typename T>
std::vector<T> to_vector(const Tensor& tensor) {
  const Tensor host = tensor.cpu().to(c10::CppTypeToScalarType<T>::value).contiguous();
  return {host.const_data_ptr<T>(), host.const_data_ptr<T>() + host.numel()};
}

// A view of host memory.
inline Tensor bytes_as_tensor(std::string& bytes) {
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte);
}

inline int64_t byte_count(const Tensor& tensor) {
  return tensor.defined() ? static_cast<int64_t>(tensor.nbytes()) : 0;
}

}  // namespace onefold
