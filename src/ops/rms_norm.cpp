#include "ops/rms_norm.h"

#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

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
  const Tensors inputs{input, gate, tracked(weight)};
  const auto forward = [&] {
    return Forward{
        backend().kernels().gated_norm.or_else(gated_rms_norm_reference)(input, gate, weight.value, epsilon),
        inputs};
  };
  return with_gradient(inputs, forward, [epsilon](const Tensors& x, const Tensor& gradient) {
    return backend().kernels().gated_norm_gradients.or_else(gated_norm_gradients_reference)(
        x[0], x[1], x[2], epsilon, gradient.contiguous());
  });
}

Tensors gated_norm_gradients_reference(const Tensor& input, const Tensor& gate, const Tensor& weight,
                                       double epsilon, const Tensor& output_gradient) {
  const Tensor wide = input.to(at::kFloat);
  const Tensor wide_gate = gate.to(at::kFloat);
  const Tensor inverse_rms = wide.square().mean(-1, /*keepdim=*/true).add_(epsilon).rsqrt_();
  const Tensor unit = wide * inverse_rms;
  const Tensor passed = at::silu(wide_gate).mul_(output_gradient);
  const Tensor of_weight = (passed * unit).flatten(0, -2).sum(0);
  const Tensor along_unit = (passed.mul_(weight) * unit).mean(-1, /*keepdim=*/true);
  const Tensor of_input = passed.addcmul_(unit, along_unit, -1).mul_(inverse_rms).to(input.scalar_type());
  return {of_input,
          at::silu_backward(unit.mul_(weight).mul_(output_gradient), wide_gate).to(gate.scalar_type()),
          of_weight};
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
