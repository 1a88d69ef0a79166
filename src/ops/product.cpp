#include "ops/product.h"

#include <limits>

#include <ATen/ops/ones.h>

#include "base/progress.h"
#include "base/stopwatch.h"
#include "device/backend.h"

namespace onefold::ops {

namespace {

// Below this on any side, packing the operands does not pay.
constexpr int64_t kShortestLargeSide = 48;

bool suits_large_kernel(const Tensor& left, const Tensor& right) {
  return backend().kernels().large_product &&
         std::min({left.size(0), left.size(1), right.size(1)}) >= kShortestLargeSide;
}

Tensor multiply(const Tensor& left, const Tensor& right) {
  mark_progress();
  if (!suits_large_kernel(left, right)) return left.mm(right);
  Tensor result = left.new_empty({left.size(0), right.size(1)});
  backend().kernels().large_product.run(result, left, right, /*accumulate=*/false);
  return result;
}

}  // namespace

Tensor product(const Tensor& input, const Tensor& weight) {
  const auto& kernel = backend().kernels().thin_product;
  return kernel && input.size(0) <= kThinRows ? kernel.run(input, weight) : multiply(input, weight.t());
}

Tensor product_reference(const Tensor& input, const Tensor& weight) { return input.mm(weight.t()); }

Tensor input_gradient_of(const Tensor& output_gradient, const Tensor& weight) {
  return multiply(output_gradient, weight);
}

void add_weight_gradient(const Tensor& sum, const Tensor& output_gradient, const Tensor& input) {
  if (suits_large_kernel(output_gradient.t(), input)) {
    backend().kernels().large_product.run(sum, output_gradient.t(), input, /*accumulate=*/true);
  } else if (input.scalar_type() == sum.scalar_type()) {
    sum.addmm_(output_gradient.t(), input);
  } else {
    sum.add_(output_gradient.t().mm(input));
  }
}

// Doubles the size until a product takes long enough to show the device's full rate.
double measure_product_rate() {
  constexpr double kLongEnough = 0.01;
  constexpr int64_t kLargestSide = 8192;
  for (int64_t side = 128;; side *= 2) {
    const Tensor matrix = at::ones({side, side}, backend().options());
    double fastest = std::numeric_limits<double>::infinity();
    for (int trial = 0; trial < 4; ++trial) {
      const Stopwatch watch;
      multiply(matrix, matrix);
      backend().synchronize();
      fastest = std::min(fastest, watch.seconds());
    }
    if (fastest >= kLongEnough || side == kLargestSide) return ratio(2 * side * side * side, fastest);
  }
}

}  // namespace onefold::ops
