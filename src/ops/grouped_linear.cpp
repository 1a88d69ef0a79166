#include "ops/grouped_linear.h"

#include "device/backend.h"
#include "ops/product.h"

namespace onefold::ops {
namespace {

void for_each_group(const Tensor& ends, const std::function<void(int64_t, int64_t, int64_t)>& use) {
  int64_t group = 0;
  int64_t begin = 0;
  for (const int64_t end : to_vector<int64_t>(ends)) {
    if (end > begin) use(group, begin, end);
    begin = end;
    ++group;
  }
}

// matrices [groups, in, out], one product after another.
Tensor grouped_product_reference(const Tensor& input, const Tensor& matrices, const Tensor& ends) {
  Tensor output = input.new_empty({input.size(0), matrices.size(2)});
  for_each_group(ends, [&](int64_t group, int64_t begin, int64_t end) {
    const Tensor rows = input.slice(0, begin, end);
    const Tensor matrix = matrices[group];
    output.slice(0, begin, end)
        .copy_(matrix.is_contiguous() ? multiply(rows, matrix) : product(rows, matrix.t()));
  });
  return output;
}

Tensor grouped_product(const Tensor& input, const Tensor& matrices, const Tensor& ends) {
  const auto& kernel = backend().kernels().grouped_product;
  return (kernel && input.size(0) > 0 ? kernel.run : grouped_product_reference)(input, matrices, ends);
}

void add_gradients(const Tensor& sums, const Tensor& output_gradient, const Tensor& input,
                   const Tensor& ends) {
  if (input.size(0) == 0) return;
  const Kernels& kernels = backend().kernels();
  if (const auto& kernel =
          kernels.fused_grouped_gradient ? kernels.fused_grouped_gradient : kernels.grouped_weight_gradient) {
    kernel.run(sums, output_gradient, input, ends);
    return;
  }
  for_each_group(ends, [&](int64_t group, int64_t begin, int64_t end) {
    add_weight_gradient(sums[group], output_gradient.slice(0, begin, end), input.slice(0, begin, end));
  });
}

}  // namespace

Tensor grouped_linear(const Tensor& input, const Weight& weight, const Tensor& ends) {
  const auto forward = [&] {
    return Forward{grouped_product(input, weight.value.mT(), ends), {weight.trainable() ? input : Tensor()}};
  };
  return with_gradient({input}, forward, [weight, ends](const Tensors& saved, const Tensor& gradient) {
    const Tensor dense = gradient.contiguous();
    if (weight.trainable()) add_gradients(weight.gradient, dense, saved[0], ends);
    return Tensors{grouped_product(dense, weight.value, ends)};
  });
}

}  // namespace onefold::ops
