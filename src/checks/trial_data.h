#pragma once

#include <ATen/core/Generator.h>

#include "device/guards.h"

namespace onefold {

// The seeded inputs of one trial, and their copies on the device, between guard bytes.
class TrialData {
 public:
  TrialData();

  // Normal values in fp32 on the CPU, which the backend's dtype holds exactly.
  Tensor draw(const Shape& shape, double deviation = 1);
  // In the backend's dtype; and in the tensor's own. A transposed matrix stays one.
  Tensor on_device(const Tensor& tensor);
  Tensor as_it_is(const Tensor& tensor) { return copy_on_device(tensor, tensor.scalar_type()); }
  Tensor copy_on_device(const Tensor& tensor, DType dtype);

  // Throws if a kernel has written outside its tensors.
  void check_guards() const;

 private:
  at::Generator generator_;
  Guards guards_;
};

}  // namespace onefold
