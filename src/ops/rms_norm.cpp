#include "ops/rms_norm.h"

#include <ATen/ops/silu.h>

#include "device/backend.h"

namespace onefold::ops {
namespace {

Tensor normalize(const Tensor& input, const Tensor& weight, double epsilon) {
  const auto& kernel = backend().kernels().rms_norm;
  return (kernel && input.numel() > 0 ? kernel.run : rms_norm_reference)(input, weight, epsilon);
}

}  // namespace

Tensor rms_norm(const Tensor& input, const NormWeight& norm) {
  if (!norm.zero_centered) return normalize(input, norm.weight, norm.epsilon);
  return normalize(input.to(at::kFloat), norm.weight.to(at::kFloat) + 1, norm.epsilon)
      .to(input.scalar_type());
}

Tensor gated_rms_norm(const Tensor& input, const Tensor& gate, const Weight& weight, double epsilon) {
  return recomputed({input, gate, tracked(weight)}, [epsilon](const Tensors& x) {
    return gated_rms_norm_reference(x[0], x[1], x[2], epsilon);
  });
}

Tensor gated_rms_norm_reference(const Tensor& input, const Tensor& gate, const Tensor& weight,
                                double epsilon) {
  const Tensor normalized = normalize(input.to(at::kFloat), weight.to(at::kFloat), epsilon);
  return (normalized * at::silu(gate.to(at::kFloat))).to(input.scalar_type());
}

Tensor rms_norm_reference(const Tensor& input, const Tensor& weight, double epsilon) {
  const Tensor wide = input.to(at::kFloat);
  const Tensor inverse_rms = (wide.square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt();
  return (wide * inverse_rms).to(input.scalar_type()) * weight;
}

}  // namespace onefold::ops
