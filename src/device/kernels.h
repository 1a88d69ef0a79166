#pragma once

#include <string>
#include <tuple>

#include "device/attention_layout.h"
#include "device/graph.h"
#include "device/recurrent_layout.h"
#include "device/sigmoid_rule.h"
#include "device/step_inputs.h"

namespace onefold {

struct KernelLabel {
  std::string name;
  bool is_optional = false;  // current releases of the vendor's software may refuse it, which is no fault
};

// A backend's fast version of an op. Where it is empty, the op's reference runs.
template <typename Signature>
struct Kernel : KernelLabel {
  Kernel() = default;
  Kernel(const char* title, Signature* function, bool optional = false)
      : KernelLabel{title, optional}, run(function) {}
  explicit operator bool() const { return run != nullptr; }
  Signature* or_else(Signature* reference) const { return run != nullptr ? run : reference; }

  Signature* run = nullptr;
};

// All fp32, one entry per parameter.
struct AdamWTensors {
  Tensors weights;
  Tensors gradients;
  Tensors first_moments;
  Tensors second_moments;
};

struct AdamWStep {
  int64_t number;  // from 1
  double lr;
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
  double gradient_scale;
};

// The sizes of a model that decide whether a kernel can serve it.
struct KernelSizes {
  static auto shapes(auto& self) {
    return std::tie(self.head, self.heads_per_kv, self.rotary_pairs, self.hidden, self.vocabulary,
                    self.experts, self.experts_per_token, self.expert_width, self.delta_key, self.delta_value,
                    self.conv_width, self.window, self.latent, self.expert_groups, self.kept_expert_groups,
                    self.image_head);
  }

  int64_t head = 0;
  int64_t heads_per_kv = 1;
  int64_t rotary_pairs = 0;
  int64_t hidden = 0;
  int64_t vocabulary = 0;
  int64_t experts = 0;
  int64_t experts_per_token = 0;
  int64_t expert_width = 0;
  int64_t delta_key = 0;  // 0 without DeltaNet layers
  int64_t delta_value = 0;
  int64_t conv_width = 0;
  int64_t window = 0;
  int64_t latent = 0;         // 0 without latent attention
  int64_t expert_groups = 0;  // 0 without a sigmoid router
  int64_t kept_expert_groups = 0;
  int64_t image_head = 0;  // 0 without a vision tower
  bool decodes = false;
};

// The most rows that count as a thin product.
constexpr int64_t kThinRows = 128;

// The headers in ops/ give each op's shapes and meaning.
struct Kernels {
  // Differentiable.
  Kernel<Tensor(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionLayout&)>
      attention;
  decltype(attention) image_attention;
  Kernel<Tensor(const Tensor& input, const Tensor& weight, double epsilon)> rms_norm;
  Kernel<Tensor(const Tensor& gate_and_up)> swiglu;
  Kernel<Tensor(const Tensor& input, const Tensor& weight)> router_logits;
  Kernel<Tensor(const DeltaInputs&, const ChunkLayout&, const Tensor& states)> delta_rule;

  // Forward only.
  Kernel<Tensor(const Tensor& input, const Tensor& cos, const Tensor& sin)> rotary;
  Kernel<Tensor(const Tensor& input, const Tensor& weight)> thin_product;
  Kernel<Tensor(const Tensor& input, const Tensor& row_keys, double probability, int64_t first_feature)>
      dropout;
  Kernel<Tensor(const Tensor& input, const Tensor& matrices, const Tensor& ends)> grouped_product;
  // Adds to sums [groups, out, in], fp32.
  Kernel<void(const Tensor& sums, const Tensor& output_gradient, const Tensor& input, const Tensor& ends)>
      grouped_weight_gradient;
  // Instead, where that one has a result in between and not every release has this.
  decltype(grouped_weight_gradient) fused_grouped_gradient;
  // Adds to sum [out, in], fp32, with no result in the inputs' narrower dtype in between.
  Kernel<void(const Tensor& sum, const Tensor& output_gradient, const Tensor& input)> weight_gradient;
  Kernel<Tensor(const Tensor& rows, const Tensor& places, const Tensor& weights)> sum_choices;
  Kernel<Tensors(const Tensor& rows, const Tensor& places, const Tensor& weights,
                 const Tensor& output_gradient)>
      choice_gradients;
  Kernel<Tensor(const Tensor& rows, const Tensor& weight, const ConvLayout&)> convolve;
  Kernel<Tensors(const Tensor& input, const Tensor& weight, const ConvLayout&, const Tensor& output_gradient)>
      conv_gradients;
  Kernel<Tensor(const Tensor& input, const Tensor& gate, const Tensor& weight, double epsilon)> gated_norm;
  Kernel<Tensors(const Tensor& input, const Tensor& gate, const Tensor& weight, double epsilon,
                 const Tensor& output_gradient)>
      gated_norm_gradients;
  Kernel<Tensor(const Tensor& bits, uint32_t distance)> right_shift;
  Kernel<Tensor(const Tensor& bits, const Tensor& weights)> bit_sums;
  // result [rows, columns], whose rows are dense, = or += left [rows, depth] x right [depth, columns].
  Kernel<void(const Tensor& result, const Tensor& left, const Tensor& right, bool accumulate)> large_product;
  // The same, where one side is short but none is empty, as with LoRA.
  Kernel<void(const Tensor& result, const Tensor& left, const Tensor& right, bool accumulate)> narrow_product;
  // Of dense logits [tokens, vocabulary] and dense targets. Scores and their gradients are [2, tokens]
  // in fp32: the target's log-prob, and the entropy.
  Kernel<Tensor(const Tensor& logits, const Tensor& targets, double temperature)> token_scores;
  Kernel<Tensor(const Tensor& logits, const Tensor& targets, double temperature, const Tensor& scores,
                const Tensor& gradients)>
      logits_gradient;
  Kernel<void(const AdamWTensors&, const AdamWStep&)> adamw;

  // Of a decode step. None waits for the device, so a graph can hold them.
  Kernel<Tensors(const Tensor& residual, const Tensor& branch, const NormWeight&)> add_norm;
  Kernel<Tensor(const AttentionInputs&, const KvPages&, const Tensor& slots)> store_keys;
  Kernel<Tensor(const Tensor& query, const KvPages&, const PagedRows&)> paged_decode;
  Kernel<Tensor(const Tensor& input, const Tensor& weight, const Tensor& windows, const Tensor& slots)>
      conv_step;
  Kernel<Tensor(const DeltaProjections&, const Tensor& states, const Tensor& slots)> delta_step;
  // For want of that one. It keeps a factor of each line of a state in `scales`.
  Kernel<Tensor(const DeltaProjections&, const Tensor& states, const Tensor& scales, const Tensor& slots)>
      scaled_delta_step;
  Kernel<ExpertChoice(const Tensor& input, const Tensor& router, int64_t per_token, bool normalizes)>
      choose_experts;
  Kernel<ExpertChoice(const Tensor& logits, const Tensor& bias, int64_t per_token, bool normalizes,
                      const SigmoidRule&)>
      choose_by_sigmoid;
  Kernel<Tensor(const Tensor& input, const ExpertChoice&, const ExpertRange&)> run_experts;
  Kernel<Tensor(const Tensor& logits, const DrawRules&)> draw;
  // A part of draw's reference.
  Kernel<Tensor(const Tensor& scores, const DrawRules&)> last_kept;
  // Needs paged_decode, whose reference has shapes that grow from step to step.
  Kernel<std::unique_ptr<GraphPool>()> graphs;
};

}  // namespace onefold
