#pragma once

#include "device/kernels.h"

namespace onefold::cpu {

Tensor bit_sums(const Tensor& bits, const Tensor& weights);
Tensor tiled_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                       const AttentionLayout& layout);

// These take fp32 and need simd_supported().
Tensor blocked_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const AttentionLayout& layout);
void blocked_product(const Tensor& result, const Tensor& left, const Tensor& right, bool accumulate);
void narrow_product(const Tensor& result, const Tensor& left, const Tensor& right, bool accumulate);
Tensor grouped_product(const Tensor& input, const Tensor& matrices, const Tensor& ends);
void grouped_weight_gradient(const Tensor& sums, const Tensor& output_gradient, const Tensor& input,
                             const Tensor& ends);
Tensor thin_product(const Tensor& input, const Tensor& weight);
Tensor rms_norm(const Tensor& input, const Tensor& weight, double epsilon);
Tensor swiglu(const Tensor& gate_and_up);
Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin);
Tensor dropout(const Tensor& input, const Tensor& row_keys, double probability, int64_t first_feature);
Tensor sum_choices(const Tensor& rows, const Tensor& places, const Tensor& weights);
Tensors choice_gradients(const Tensor& rows, const Tensor& places, const Tensor& weights,
                         const Tensor& output_gradient);
Tensor delta_rule(const DeltaInputs& x, const ChunkLayout& layout, const Tensor& states);
Tensor convolve(const Tensor& rows, const Tensor& weight, const ConvLayout& layout);
Tensors conv_gradients(const Tensor& input, const Tensor& weight, const ConvLayout& layout,
                       const Tensor& output_gradient);
Tensors gated_norm_gradients(const Tensor& input, const Tensor& gate, const Tensor& weight, double epsilon,
                             const Tensor& output_gradient);
Tensor token_scores(const Tensor& logits, const Tensor& targets, double temperature);
Tensor logits_gradient(const Tensor& logits, const Tensor& targets, double temperature, const Tensor& scores,
                       const Tensor& gradients);

// Blocks hold a multiple of 8 tokens.
Tensor paged_decode(const Tensor& query, const KvPages& pages, const PagedRows& rows);
Tensor store_keys(const AttentionInputs& inputs, const KvPages& pages, const Tensor& slots);
Tensors add_norm(const Tensor& residual, const Tensor& branch, const NormWeight& norm);
Tensor gated_norm(const Tensor& input, const Tensor& gate, const Tensor& weight, double epsilon);
Tensor conv_step(const Tensor& input, const Tensor& weight, const Tensor& windows, const Tensor& slots);
Tensor delta_step(const DeltaProjections& x, const Tensor& states, const Tensor& slots);
Tensor run_experts(const Tensor& input, const ExpertChoice& choice, const ExpertRange& range);
Tensor draw(const Tensor& logits, const DrawRules& rules);

inline float* values_of(const Tensor& tensor) { return tensor.data_ptr<float>(); }
inline const int32_t* indices_of(const Tensor& tensor) { return tensor.const_data_ptr<int32_t>(); }

// A tensor of up to three dimensions, the last of them dense, without LibTorch's checks at each use.
class Rows {
 public:
  explicit Rows(const Tensor& tensor)
      : data_(values_of(tensor)), outer_(tensor.stride(0)), inner_(tensor.dim() > 1 ? tensor.stride(1) : 0) {}
  float* at(int64_t row, int64_t head = 0) const { return data_ + (row * outer_) + (head * inner_); }

 private:
  float* data_;
  int64_t outer_;
  int64_t inner_;
};

inline Tensor with_dense_rows(const Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

}  // namespace onefold::cpu
