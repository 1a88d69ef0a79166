#include "checks/trial_data.h"

#include <ATen/CPUGeneratorImpl.h>

#include "base/error.h"
#include "device/backend.h"

namespace onefold {

TrialData::TrialData() : generator_(at::detail::createCPUGenerator(1)) {}

Tensor TrialData::draw(const Shape& shape, double deviation) {
  return at::empty(shape, at::kFloat).normal_(0, deviation, generator_).to(backend().dtype()).to(at::kFloat);
}

Tensor TrialData::on_device(const Tensor& tensor) { return copy_on_device(tensor, backend().dtype()); }

Tensor TrialData::copy_on_device(const Tensor& tensor, DType dtype) {
  if (tensor.dim() == 2 && !tensor.is_contiguous() && tensor.t().is_contiguous())
    return copy_on_device(tensor.t(), dtype).t();
  return guards_.empty(tensor.sizes(), backend().options().dtype(dtype))
      .copy_(tensor.detach().to(dtype).contiguous());
}

void TrialData::check_guards() const {
  if (!guards_.intact()) fail("it writes outside its tensors");
}

}  // namespace onefold
