#include "ops/bit_sums.h"

#include "device/backend.h"

namespace onefold::ops {

Tensor bit_sums(const Tensor& bits, const Tensor& weights) {
  return backend().kernels().bit_sums.or_else(bit_sums_reference)(bits, weights);
}

Tensor bit_sums_reference(const Tensor& bits, const Tensor& weights) {
  return bits.to(at::kLong).mul_(weights).sum(-1);
}

}  // namespace onefold::ops
