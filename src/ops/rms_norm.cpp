#include "ops/rms_norm.h"

#include "device/backend.h"

namespace onefold::ops {

Tensor rms_norm(const Tensor& input, const Weight& weight, double epsilon) {
  const auto& kernel = backend().kernels().rms_norm;
  return (kernel ? kernel.run : rms_norm_reference)(input, tracked(weight), epsilon);
}

Tensor rms_norm_reference(const Tensor& input, const Tensor& weight, double epsilon) {
  const Tensor wide = input.to(at::kFloat);
  const Tensor inverse_rms = (wide.square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt();
  return (wide * inverse_rms).to(input.scalar_type()) * weight;
}

}  // namespace onefold::ops
