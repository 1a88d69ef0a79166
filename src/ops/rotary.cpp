#include "ops/rotary.h"

#include <ATen/ops/mul.h>

#include "ops/autograd.h"

namespace onefold::ops {
namespace {

Tensor rotate(const Tensor& input, const RotaryAngles& angles, int direction) {
  const Tensor output = at::empty(input.sizes(), input.options());
  const int64_t pairs = angles.cos.size(2);
  const Shape parts{pairs, pairs, input.size(2) - (2 * pairs)};
  const Tensors from = input.split_with_sizes(parts, 2);
  Tensors to = output.split_with_sizes(parts, 2);
  to[2].copy_(from[2]);
  at::mul_out(to[0], from[0], angles.cos).addcmul_(from[1], angles.sin, -direction);
  at::mul_out(to[1], from[1], angles.cos).addcmul_(from[0], angles.sin, direction);
  return output;
}

}  // namespace

RotaryAngles rotary_angles(const Tensor& positions, const Tensor& frequencies, DType dtype) {
  const Tensor angles = positions.to(at::kFloat).view({-1, 1, 1}) * frequencies;
  return {angles.cos().to(dtype), angles.sin().to(dtype)};
}

Tensor rotary(const Tensor& input, const RotaryAngles& angles) {
  return with_gradient(
      {input}, [&] { return Forward{rotate(input, angles, 1), {}}; },
      [angles](const Tensors& /*saved*/, const Tensor& gradient) {
        return Tensors{rotate(gradient, angles, -1)};
      });
}

}  // namespace onefold::ops
