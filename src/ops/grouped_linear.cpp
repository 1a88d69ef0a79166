#include "ops/grouped_linear.h"

#include "device/backend.h"
#include "ops/product.h"
#include "ops/rows.h"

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

Tensor plain_grouped_linear(const Tensor& input, const Weight& weight, const Tensor& ends) {
  const auto forward = [&] {
    return Forward{grouped_product(input, weight.value.mT(), ends), {weight.trainable() ? input : Tensor()}};
  };
  return with_gradient({input}, forward, [weight, ends](const Tensors& saved, const Tensor& gradient) {
    const Tensor dense = gradient.contiguous();
    if (weight.trainable()) add_gradients(weight.gradient, dense, saved[0], ends);
    return Tensors{grouped_product(dense, weight.value, ends)};
  });
}

// The grouped kernels take rows of a multiple of 16 bytes, so a factor's rank is padded with zeros.
Tensor padded_grouped_linear(const Tensor& input, const Weight& factor, int64_t rank_dimension,
                             const Tensor& ends) {
  constexpr int64_t kRankUnit = 8;
  const int64_t rank = factor.value.size(rank_dimension);
  if (rank % kRankUnit == 0) return plain_grouped_linear(input, factor, ends);
  const Tensor padded = padded_to(factor.value, round_up(rank, kRankUnit), rank_dimension);
  return with_gradient(
      {input}, [&] { return Forward{grouped_product(input, padded.mT(), ends), {input}}; },
      [=](const Tensors& saved, const Tensor& gradient) {
        const Tensor dense = gradient.contiguous();
        if (factor.trainable()) {
          const Tensor sums = factor.gradient.new_zeros(padded.sizes());
          add_gradients(sums, dense, saved[0], ends);
          factor.gradient.add_(sums.narrow(rank_dimension, 0, rank));
        }
        return Tensors{grouped_product(dense, padded, ends)};
      });
}

}  // namespace

Tensor grouped_linear(const Tensor& input, const Weight& weight, const Tensor& ends,
                      const GroupedUpdate& update) {
  Tensor output = plain_grouped_linear(input, weight, ends);
  if (!update.a.value.defined()) return output;
  const Tensor reduced = padded_grouped_linear(input, update.a, /*rank_dimension=*/1, ends);
  return output.add(padded_grouped_linear(reduced, update.b, /*rank_dimension=*/2, ends), update.scale);
}

}  // namespace onefold::ops
