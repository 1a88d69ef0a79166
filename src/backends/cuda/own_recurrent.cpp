#include <bit>

#include "backends/cuda/arguments.h"

namespace onefold::cuda {
namespace {

Tensor own_conv_step(const Tensor& input, const Tensor& weight, const Tensor& windows, const Tensor& slots) {
  Tensor output = new_output(input, input.sizes());
  const bool fits_packs =
      weight.size(2) == kPackedConvWidth && comes_in_packs(8, {input, windows, weight.flatten()});
  with_pack_of<8>(input, fits_packs, [&]<typename T, int kPack> {
    start_threads(ConvStep<T, kPack>{.input = as_rows<const T>(input),
                                     .weight = dense<T>(weight),
                                     .windows = as_heads<T>(windows),
                                     .slots = dense<int32_t>(slots),
                                     .output = dense<T>(output),
                                     .rows = extent(input, 0),
                                     .channels = extent(input, 1),
                                     .width = extent(weight, 2)},
                  input.numel() / kPack);
  });
  return output;
}

Tensor own_delta_step(const DeltaProjections& x, const Tensor& states, const Tensor& slots) {
  const int key_size = extent(x.key, 2);
  const auto line_lanes = static_cast<int>(std::bit_ceil<uint64_t>(ceil_div(key_size, kDeltaValuesPerLane)));
  if (line_lanes > kLanes)
    fail("delta_step: the key size is {}, and the kernel takes {}", key_size, kLanes * kDeltaValuesPerLane);
  if (states.size(2) > 1 && states.stride(2) != key_size) fail("delta_step: a head's state must be dense");
  const int64_t warps_per_head = ceil_div(ceil_div(x.value.size(2), kDeltaLinesPerLane) * line_lanes, kLanes);
  Tensor output = new_output(x.value, x.value.sizes());
  const bool fits_packs = line_lanes == kPackedLineLanes && comes_in_packs(4, {x.query, x.key, states});
  with_pack_of<4>(output, fits_packs, [&]<typename T, int kPack> {
    start_warps(DeltaStep<T, kPack>{.query = as_heads<const T>(x.query),
                                    .key = as_heads<const T>(x.key),
                                    .value = as_heads<const T>(x.value),
                                    .beta_logit = as_rows<const T>(x.beta_logit),
                                    .time_step = as_rows<const T>(x.time_step),
                                    .time_step_bias = dense<float>(x.time_step_bias),
                                    .log_decay_rate = dense<float>(x.log_decay_rate),
                                    .states = as_heads<float>(states),
                                    .slots = dense<int32_t>(slots),
                                    .output = dense<T>(output),
                                    .epsilon = static_cast<float>(kUnitLengthEpsilon),
                                    .rows = extent(output, 0),
                                    .heads = extent(output, 1),
                                    .sharing = extent(output, 1) / extent(x.key, 1),
                                    .key_size = key_size,
                                    .value_size = extent(output, 2),
                                    .line_lanes = line_lanes,
                                    .warps_per_head = static_cast<int>(warps_per_head)},
                output.size(0) * output.size(1) * warps_per_head);
  });
  return output;
}

}  // namespace

void add_recurrent_kernels(Kernels& kernels) {
  kernels.conv_step = {kOwnKernelName, own_conv_step};
  kernels.delta_step = {kOwnKernelName, own_delta_step};
}

}  // namespace onefold::cuda
