#include "ops/product.h"

#include "base/progress.h"
#include "device/backend.h"

namespace onefold::ops {

namespace {

// Below this on any side, packing the operands does not pay.
constexpr int64_t kShortestLargeSide = 48;
constexpr int64_t kMostCachedValues = int64_t{1} << 17U;

// It may be empty.
const auto& kernel_for(const Tensor& left, const Tensor& right) {
  static const decltype(Kernels::large_product) none;
  const int64_t shortest = std::min({left.size(0), left.size(1), right.size(1)});
  const Kernels& kernels = backend().kernels();
  if (shortest >= kShortestLargeSide) return kernels.large_product;
  // Its right operand is read many times, or its result written many times, so that must fit the cache.
  const int64_t reused = (left.stride(1) == 1 ? left.size(1) : left.size(0)) * right.size(1);
  return shortest > 0 && reused <= kMostCachedValues ? kernels.narrow_product : none;
}

}  // namespace

Tensor multiply(const Tensor& left, const Tensor& right) {
  mark_progress();
  const auto& kernel = kernel_for(left, right);
  if (!kernel) return left.mm(right);
  Tensor result = left.new_empty({left.size(0), right.size(1)});
  kernel.run(result, left, right, /*accumulate=*/false);
  return result;
}

void add_product(const Tensor& sum, const Tensor& left, const Tensor& right) {
  if (const auto& kernel = kernel_for(left, right)) {
    kernel.run(sum, left, right, /*accumulate=*/true);
  } else if (left.scalar_type() == sum.scalar_type()) {
    sum.addmm_(left, right);
  } else {
    sum.add_(left.mm(right));
  }
}

Tensor product(const Tensor& input, const Tensor& weight) {
  const auto& kernel = backend().kernels().thin_product;
  return kernel && input.size(0) <= kThinRows ? kernel.run(input, weight) : multiply(input, weight.t());
}

Tensor product_reference(const Tensor& input, const Tensor& weight) { return input.mm(weight.t()); }

void add_weight_gradient(const Tensor& sum, const Tensor& output_gradient, const Tensor& input) {
  const auto& kernel = backend().kernels().weight_gradient;
  if (kernel && input.size(0) > 0 && input.scalar_type() != at::kFloat) {
    kernel.run(sum, output_gradient, input);
  } else {
    add_product(sum, output_gradient.t(), input);
  }
}

}  // namespace onefold::ops
