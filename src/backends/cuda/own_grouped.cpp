#include "backends/cuda/arguments.h"

namespace onefold::cuda {
namespace {

int64_t squares_of(int64_t side) { return ceil_div(side, GroupedTiles::kSide); }

Tensor own_grouped_product(const Tensor& input, const Tensor& matrices, const Tensor& ends) {
  const bool is_transposed = matrices.stride(2) != 1;
  const Tensor rows = in_packs(input);
  const Tensor stored = in_packs(is_transposed ? matrices.mT() : matrices);
  Tensor output = new_output(input, {input.size(0), matrices.size(2)});
  const auto start = [&]<bool kIsTransposed> {
    start_blocks(GroupedProduct<kIsTransposed>{{dense<int32_t>(ends), extent(ends, 0), extent(input, 1),
                                                extent(output, 1)},
                                               as_rows<const Bf16>(rows),
                                               as_heads<const Bf16>(stored),
                                               as_rows<Bf16>(output)},
                 (squares_of(input.size(0)) + ends.size(0) - 1) * squares_of(output.size(1)));
  };
  is_transposed ? start.operator()<true>() : start.operator()<false>();
  return output;
}

void own_grouped_gradient(const Tensor& sums, const Tensor& output_gradient, const Tensor& input,
                          const Tensor& ends) {
  const Tensors operands{in_packs(output_gradient), in_packs(input)};
  start_blocks(GroupedGradient{{dense<int32_t>(ends), extent(ends, 0), extent(sums, 2), extent(sums, 1)},
                               as_rows<const Bf16>(operands[0]),
                               as_rows<const Bf16>(operands[1]),
                               as_heads<float>(sums)},
               ends.size(0) * squares_of(sums.size(1)) * squares_of(sums.size(2)));
}

Tensor own_sum_choices(const Tensor& rows, const Tensor& places, const Tensor& weights) {
  Tensor output = new_output(rows, {places.size(0), rows.size(1)});
  with_pack_of<8>(rows, comes_in_packs(8, {rows}), [&]<typename T, int kPack> {
    start_threads(SumRows<T, kPack>{.rows = as_rows<const T>(rows),
                                    .places = dense<int32_t>(places),
                                    .weights = weights.defined() ? dense<float>(weights) : nullptr,
                                    .output = as_rows<T>(output),
                                    .tokens = extent(places, 0),
                                    .per_token = extent(places, 1),
                                    .hidden = extent(rows, 1)},
                  output.numel() / kPack);
  });
  return output;
}

Tensors own_choice_gradients(const Tensor& rows, const Tensor& places, const Tensor& weights,
                             const Tensor& output_gradient) {
  Tensors gradients{new_output(rows, rows.sizes()), new_output(weights, weights.sizes())};
  with_pack_of<8>(rows, comes_in_packs(8, {rows, output_gradient}), [&]<typename T, int kPack> {
    start_warps(ChoiceGradients<T, kPack>{.rows = as_rows<const T>(rows),
                                          .places = dense<int32_t>(places),
                                          .weights = dense<float>(weights),
                                          .of_output = as_rows<const T>(output_gradient),
                                          .of_rows = as_rows<T>(gradients[0]),
                                          .of_weights = dense<float>(gradients[1]),
                                          .tokens = extent(places, 0),
                                          .per_token = extent(places, 1),
                                          .hidden = extent(rows, 1)},
                places.numel());
  });
  return gradients;
}

}  // namespace

void add_grouped_kernels(Kernels& kernels, DType dtype, const KernelSizes& sizes) {
  kernels.sum_choices = {kOwnKernelName, own_sum_choices};
  kernels.choice_gradients = {kOwnKernelName, own_choice_gradients};
  if (dtype != at::kBFloat16 || sizes.hidden % 8 != 0 || sizes.expert_width % 8 != 0) return;
  if (!kernels.grouped_product) kernels.grouped_product = {kOwnKernelName, own_grouped_product};
  kernels.grouped_weight_gradient = {kOwnKernelName, own_grouped_gradient};
}

}  // namespace onefold::cuda
