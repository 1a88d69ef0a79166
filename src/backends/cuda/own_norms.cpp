#include "backends/cuda/arguments.h"

namespace onefold::cuda {
namespace {

Tensors own_add_norm(const Tensor& residual, const Tensor& branch, const NormWeight& norm) {
  Tensors results{new_output(residual, residual.sizes()), new_output(residual, residual.sizes())};
  with_pack_of<8>(residual, comes_in_packs(8, {residual, branch, norm.weight}), [&]<typename T, int kPack> {
    start_blocks(AddNorm<T, kPack>{.residual = as_rows<const T>(residual),
                                   .branch = as_rows<const T>(branch),
                                   .norm = as_norm<T>(norm),
                                   .sums = dense<T>(results[0]),
                                   .normed = dense<T>(results[1]),
                                   .rows = extent(residual, 0),
                                   .hidden = extent(residual, 1)},
                 residual.size(0));
  });
  return results;
}

Tensor own_gated_norm(const Tensor& input, const Tensor& gate, const Tensor& weight, double epsilon) {
  Tensor output = new_output(input, input.sizes());
  with_type_of(input, [&]<typename T> {
    start_warps(GatedNorm<T>{.input = as_heads<const T>(input),
                             .gate = as_heads<const T>(gate),
                             .weight = dense<float>(weight),
                             .output = dense<T>(output),
                             .epsilon = static_cast<float>(epsilon),
                             .rows = extent(input, 0),
                             .heads = extent(input, 1),
                             .size = extent(input, 2)},
                input.size(0) * input.size(1));
  });
  return output;
}

Tensors own_gated_norm_gradients(const Tensor& input, const Tensor& gate, const Tensor& weight,
                                 double epsilon, const Tensor& output_gradient) {
  const int64_t strips = ceil_div(input.size(0) * input.size(1), GatedNormGradients<float>::kStrip);
  const Tensors gradients{new_output(input, input.sizes()), new_output(input, input.sizes()),
                          new_output(weight, {strips, input.size(2)})};
  with_type_of(input, [&]<typename T> {
    start_warps(GatedNormGradients<T>{.input = as_heads<const T>(input),
                                      .gate = as_heads<const T>(gate),
                                      .weight = dense<float>(weight),
                                      .of_output = dense<T>(output_gradient),
                                      .of_input = dense<T>(gradients[0]),
                                      .of_gate = dense<T>(gradients[1]),
                                      .of_weight = dense<float>(gradients[2]),
                                      .epsilon = static_cast<float>(epsilon),
                                      .rows = extent(input, 0),
                                      .heads = extent(input, 1),
                                      .size = extent(input, 2)},
                strips);
  });
  return {gradients[0], gradients[1], gradients[2].sum(0)};
}

}  // namespace

void add_norm_kernels(Kernels& kernels, const KernelSizes& sizes) {
  kernels.add_norm = {kOwnKernelName, own_add_norm};
  kernels.gated_norm = {kOwnKernelName, own_gated_norm};
  if (sizes.delta_value <= GatedNormGradients<float>::kMostSize)
    kernels.gated_norm_gradients = {kOwnKernelName, own_gated_norm_gradients};
}

}  // namespace onefold::cuda
