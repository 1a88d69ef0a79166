#include "ops/product.h"

#include "device/backend.h"

namespace onefold::ops {

Tensor product(const Tensor& input, const Tensor& weight) {
  const auto& kernel = backend().kernels().thin_product;
  return kernel && input.size(0) <= kThinRows ? kernel.run(input, weight) : product_reference(input, weight);
}

Tensor product_reference(const Tensor& input, const Tensor& weight) { return input.mm(weight.t()); }

void add_weight_gradient(const Tensor& sum, const Tensor& output_gradient, const Tensor& input) {
  if (input.scalar_type() == sum.scalar_type()) {
    sum.addmm_(output_gradient.t(), input);
  } else {
    sum.add_(output_gradient.t().mm(input));
  }
}

}  // namespace onefold::ops
