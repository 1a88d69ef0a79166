#include "ops/rotary.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>

#include "device/backend.h"
#include "ops/autograd.h"

namespace onefold::ops {
namespace {

Tensor rotate(const Tensor& input, const Tensor& cos, const Tensor& sin) {
  return backend().kernels().rotary.or_else(rotary_reference)(input, cos, sin);
}

}  // namespace

RotaryAngles rotary_angles(const Tensor& positions, const Tensor& frequencies, DType dtype, double factor) {
  const Tensor places =
      positions.dim() == 1 ? positions.view({-1, 1, 1}) : at::cat({positions, positions}, 1).unsqueeze(1);
  const Tensor angles = places.to(at::kFloat) * at::cat({frequencies, frequencies});
  const auto scaled = [&](const Tensor& values) {
    return (factor == 1 ? values : values * factor).to(dtype);
  };
  return {scaled(angles.cos()), scaled(angles.sin())};
}

Tensor rotary(const Tensor& input, const RotaryAngles& angles) {
  return with_gradient(
      {input}, [&] { return Forward{rotate(input, angles.cos, angles.sin), {}}; },
      [angles](const Tensors& /*saved*/, const Tensor& gradient) {
        return Tensors{rotate(gradient, angles.cos, -angles.sin)};
      });
}

Tensor rotary_in_fp32(const Tensor& input, const RotaryAngles& angles) {
  const auto turned = [](const Tensor& x, const Tensor& cos, const Tensor& sin) {
    return rotary_reference(x.to(at::kFloat), cos, sin).to(x.scalar_type());
  };
  return with_gradient(
      {input}, [&] { return Forward{turned(input, angles.cos, angles.sin), {}}; },
      [angles, turned](const Tensors& /*saved*/, const Tensor& gradient) {
        return Tensors{turned(gradient, angles.cos, -angles.sin)};
      });
}

Tensor rotary_reference(const Tensor& input, const Tensor& cos, const Tensor& sin) {
  const Tensor output = at::empty(input.sizes(), input.options());
  const int64_t pairs = cos.size(2) / 2;
  const Shape parts{pairs, pairs, input.size(2) - (2 * pairs)};
  const Tensors from = input.split_with_sizes(parts, 2);
  Tensors to = output.split_with_sizes(parts, 2);
  const Tensor half_cos = cos.narrow(2, 0, pairs);
  const Tensor half_sin = sin.narrow(2, 0, pairs);
  to[2].copy_(from[2]);
  at::mul_out(to[0], from[0], half_cos).addcmul_(from[1], half_sin, -1);
  at::mul_out(to[1], from[1], half_cos).addcmul_(from[0], half_sin);
  return output;
}

}  // namespace onefold::ops
