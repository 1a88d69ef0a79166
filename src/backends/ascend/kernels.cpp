#include "backends/ascend/kernels.h"

#include <cmath>

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>

#include "backends/ascend/vendor_op.h"
#include "ops/attention.h"

namespace onefold::ascend {
namespace {

constexpr int64_t kMaskSide = 2048;
constexpr int64_t kMaskFromBottomRight = 3;
constexpr int64_t kBandFromBottomRight = 4;
constexpr int64_t kMostPackedSequences = 1024;

// Sequences [first, last) of a packed tensor.
struct PackedRange {
  PackedRange(const Offsets& offsets, int64_t first, int64_t last) : begin(offsets.begin(first)) {
    for (int64_t sequence = first; sequence < last; ++sequence) ends.push_back(offsets.end(sequence) - begin);
  }

  Tensor of(const Tensor& tokens) const {
    return (ends.back() == tokens.size(0) ? tokens : tokens.narrow(0, begin, ends.back())).contiguous();
  }

  int64_t begin;
  Shape ends;  // with no leading 0
};

// Without the mask the op is not causal, whatever the mode, and its scale defaults to 1.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionLayout& layout) {
  constexpr int64_t kUnbounded = std::numeric_limits<int32_t>::max();
  constexpr int64_t kDefaultMask = 0;
  const bool slides = layout.window > 0;
  const int64_t mode = slides ? kBandFromBottomRight : kMaskFromBottomRight;
  Tensors outputs;
  for (int64_t first = 0; first < layout.queries.sequences(); first += kMostPackedSequences) {
    const int64_t last = std::min(first + kMostPackedSequences, layout.queries.sequences());
    const PackedRange queries(layout.queries, first, last);
    const PackedRange keys(layout.keys, first, last);
    outputs.push_back(
        first_result("npu::npu_fusion_attention",
                     {{"query", queries.of(query)},
                      {"key", keys.of(key)},
                      {"value", keys.of(value)},
                      {"head_num", query.size(1)},
                      {"input_layout", "TND"},
                      {"atten_mask", layout.is_causal ? c10::IValue(causal_mask()) : c10::IValue()},
                      {"sparse_mode", layout.is_causal ? mode : kDefaultMask},
                      {"pre_tockens", slides ? layout.window - 1 : kUnbounded},
                      {"next_tockens", slides ? 0 : kUnbounded},
                      {"scale", ops::attention_scale(query)},
                      {"actual_seq_qlen", queries.ends},
                      {"actual_seq_kvlen", keys.ends}}));
  }
  return outputs.size() == 1 ? outputs.front() : at::cat(outputs);
}

Tensor rms_norm(const Tensor& input, const Tensor& weight, double epsilon) {
  return first_result("npu::npu_rms_norm",
                      {{"input", input.contiguous()}, {"gamma", weight}, {"epsilon", epsilon}});
}

enum class GroupedAlong : uint8_t { kRows = 0, kDepth = 2 };

Tensor grouped_matmul(const Tensor& left, const Tensor& right, const Tensor& ends, GroupedAlong axis) {
  constexpr int64_t kCumulative = 0;
  return call_vendor_op("npu::npu_grouped_matmul", {{"x", Tensors{left}},
                                                    {"weight", Tensors{right}},
                                                    {"group_list", ends.to(at::kLong)},
                                                    {"group_list_type", kCumulative},
                                                    {"group_type", static_cast<int64_t>(axis)},
                                                    {"split_item", axis == GroupedAlong::kRows ? 2 : 3}})
      .front()
      .toTensorVector()
      .front();
}

Tensor grouped_product(const Tensor& input, const Tensor& matrices, const Tensor& ends) {
  return grouped_matmul(input.contiguous(), matrices, ends, GroupedAlong::kRows);
}

// The vendor does not say what an empty group's matrix holds.
void multiply_then_add(const Tensor& sums, const Tensor& output_gradient, const Tensor& input,
                       const Tensor& ends) {
  const Tensor begins = at::cat({ends.new_zeros({1}), ends.narrow(0, 0, ends.size(0) - 1)});
  sums.add_(grouped_matmul(output_gradient.contiguous().t(), input.contiguous(), ends, GroupedAlong::kDepth)
                .masked_fill_((begins == ends).view({-1, 1, 1}), 0));
}

// Older releases lack it, and it takes no fp32 rows.
void add_gradients(const Tensor& sums, const Tensor& output_gradient, const Tensor& input,
                   const Tensor& ends) {
  call_vendor_op(
      "npu::npu_grouped_matmul_add_",
      {{"input", sums}, {"x", output_gradient}, {"weight", input}, {"group_list", ends.to(at::kLong)}});
}

// As one group. The op takes under 65,536 outputs, and a head has more.
void add_gradient(const Tensor& sum, const Tensor& output_gradient, const Tensor& input) {
  constexpr int64_t kMostOutputs = 65024;
  const Tensor end = input.new_full({1}, input.size(0), at::kLong);
  for (int64_t first = 0; first < sum.size(0); first += kMostOutputs) {
    add_gradients(sum.slice(0, first, first + kMostOutputs).unsqueeze(0),
                  output_gradient.slice(1, first, first + kMostOutputs), input, end);
  }
}

// bitwise_right_shift would run on the host, and __rshift__ on the card's slow general cores. fp32 holds any
// 24 neighbouring bits exactly.
Tensor right_shift(const Tensor& bits, uint32_t distance) {
  const auto shifted = [&](uint32_t mask) {
    const Tensor part = bits.bitwise_and(static_cast<int32_t>(mask)).to(at::kFloat);
    return part.mul_(std::ldexp(1, -static_cast<int>(distance))).to(at::kInt);
  };
  constexpr uint32_t kHighBits = ~0U << 8U;
  const uint32_t kept = ~0U << distance;
  const Tensor high = shifted(kept & kHighBits).bitwise_and_(static_cast<int32_t>(~0U >> distance));
  return (kept & ~kHighBits) == 0 ? high : high.add_(shifted(kept & ~kHighBits));
}

// The vendor's version of this op ignores grad_scale.
void adamw(const AdamWTensors& tensors, const AdamWStep& step) {
  if (step.gradient_scale != 1) {
    for (const Tensor& gradient : tensors.gradients) gradient.mul_(step.gradient_scale);
  }
  const Tensors step_numbers(tensors.weights.size(), tensors.weights.front().new_full({}, step.number));
  at::_fused_adamw_(tensors.weights, tensors.gradients, tensors.first_moments, tensors.second_moments,
                    /*max_exp_avg_sqs=*/{}, step_numbers, step.lr, step.beta1, step.beta2, step.weight_decay,
                    step.epsilon, /*amsgrad=*/false, /*maximize=*/false);
}

}  // namespace

Tensor swiglu(const Tensor& gate_and_up) {
  return first_result("npu::npu_swiglu", {{"input", gate_and_up.contiguous()}, {"dim", -1}});
}

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin) {
  const int64_t turning = cos.size(2);
  const Tensor turned =
      first_result("npu::npu_rotary_mul", {{"input", input.narrow(2, 0, turning).contiguous().unsqueeze(0)},
                                           {"r1", cos.unsqueeze(0)},
                                           {"r2", sin.unsqueeze(0)},
                                           {"rotary_mode", "half"}})
          .squeeze(0);
  return turning == input.size(2) ? turned : at::cat({turned, input.slice(2, turning)}, 2);
}

Kernels fused_kernels(DType dtype) {
  Kernels kernels{.attention = {"npu_fusion_attention", attention},
                  .image_attention = {"npu_fusion_attention", attention},
                  .rms_norm = {"npu_rms_norm", rms_norm},
                  .swiglu = {"npu_swiglu", swiglu},
                  .rotary = {"npu_rotary_mul", rotary},
                  .grouped_product = {"npu_grouped_matmul", grouped_product},
                  .grouped_weight_gradient = {"npu_grouped_matmul", multiply_then_add},
                  .right_shift = {"through float32", right_shift},
                  .adamw = {"fused", adamw}};
  if (dtype != at::kFloat) {
    kernels.fused_grouped_gradient = {"npu_grouped_matmul_add_", add_gradients, /*optional=*/true};
    kernels.weight_gradient = {"npu_grouped_matmul_add_", add_gradient, /*optional=*/true};
  }
  return with_step_kernels(kernels);
}

Tensor make_causal_mask(at::Device device) {
  return at::ones({kMaskSide, kMaskSide}, at::kBool).triu(1).to(device);
}

}  // namespace onefold::ascend
