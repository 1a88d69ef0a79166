#include "backends/cuda/arguments.h"

namespace onefold::cuda {
namespace {

constexpr int kConvPack = 4;

int64_t strips_of(const ConvLayout& layout) {
  return ceil_div(layout.sources.size(0), ConvStrips<float, 1>::kStrip);
}

template <typename T, int kPack>
ConvStrips<T, kPack> in_strips(const Tensor& rows, const Tensor& weight, const ConvLayout& layout) {
  return {.input = as_rows<const T>(rows),
          .weight = dense<T>(weight),
          .sources = dense<int32_t>(layout.sources),
          .row_of_place = dense<int32_t>(layout.row_of_place),
          .input_rows = extent(rows, 0),
          .tokens = static_cast<int>(layout.tokens),
          .places = extent(layout.sources, 0),
          .channels = extent(rows, 1),
          .width = extent(weight, 2)};
}

Tensor own_convolve(const Tensor& rows, const Tensor& weight, const ConvLayout& layout) {
  Tensor output = new_output(rows, {layout.tokens, rows.size(1)});
  with_pack_of<kConvPack>(rows, comes_in_packs(kConvPack, {rows}), [&]<typename T, int kPack> {
    start_threads(Convolve<T, kPack>{in_strips<T, kPack>(rows, weight, layout), as_rows<T>(output)},
                  strips_of(layout) * rows.size(1) / kPack);
  });
  return output;
}

Tensors own_conv_gradients(const Tensor& input, const Tensor& weight, const ConvLayout& layout,
                           const Tensor& output_gradient) {
  const Tensor of_rows = new_output(input, {layout.sources.size(0), input.size(1)});
  const Tensor of_weight = new_output(input, {strips_of(layout), input.size(1), weight.size(2)}, at::kFloat);
  with_pack_of<kConvPack>(
      input, comes_in_packs(kConvPack, {input, output_gradient}), [&]<typename T, int kPack> {
        start_threads(ConvGradients<T, kPack>{in_strips<T, kPack>(input, weight, layout),
                                              as_rows<const T>(output_gradient), as_rows<T>(of_rows),
                                              as_heads<float>(of_weight)},
                      strips_of(layout) * input.size(1) / kPack);
      });
  return {of_rows, of_weight.sum(0).unsqueeze(1)};
}

}  // namespace

void add_convolution_kernels(Kernels& kernels, const KernelSizes& sizes) {
  if (sizes.conv_width > kMostConvWidth) return;
  kernels.convolve = {kOwnKernelName, own_convolve};
  kernels.conv_gradients = {kOwnKernelName, own_conv_gradients};
}

}  // namespace onefold::cuda
