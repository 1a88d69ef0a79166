#include <bit>
#include <cmath>

#include <ATen/ops/addcmul.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>

#include "backends/ascend/kernels.h"
#include "backends/ascend/vendor_op.h"
#include "device/backend.h"
#include "ops/attention.h"
#include "ops/router.h"
#include "ops/rows.h"
#include "ops/sample.h"

namespace onefold::ascend {
namespace {

Tensor normalized(const Tensor& input, const NormWeight& norm) {
  // Only the second takes rows that are not dense.
  return norm.zero_centered
             ? first_result(
                   "npu::npu_gemma_rms_norm",
                   {{"input", input.contiguous()}, {"gamma", norm.weight}, {"epsilon", norm.epsilon}})
             : first_result("npu::npu_rms_norm",
                            {{"input", input}, {"gamma", norm.weight}, {"epsilon", norm.epsilon}});
}

void put_rows(const Tensor& pool, const Tensor& slots, const Tensor& rows) {
  call_vendor_op("npu::npu_scatter_nd_update_",
                 {{"input", pool}, {"indices", slots.unsqueeze(1)}, {"updates", rows}});
}

// The fused op takes its factors in the model's dtype, in which 1 + weight would lose the weight's last bits.
Tensors add_norm(const Tensor& residual, const Tensor& branch, const NormWeight& norm) {
  if (norm.zero_centered) {
    const Tensor sum = residual + branch;
    return {sum, normalized(sum, norm)};
  }
  const auto results =
      call_vendor_op("npu::npu_add_rms_norm",
                     {{"x1", residual}, {"x2", branch}, {"gamma", norm.weight}, {"epsilon", norm.epsilon}});
  return {results[2].toTensor(), results[0].toTensor()};
}

// The vendor's op that does all of this writes only a tiled cache, and turns only whole heads.
Tensor store_keys(const AttentionInputs& inputs, const KvPages& pages, const Tensor& slots) {
  const auto rotated = [&](const Tensor& heads, const NormWeight& norm) {
    return rotary(norm.weight.defined() ? normalized(heads, norm) : heads, inputs.cos, inputs.sin);
  };
  put_rows(pages.keys.flatten(0, 1), slots, rotated(inputs.key, inputs.key_norm));
  put_rows(pages.values.flatten(0, 1), slots, inputs.value);
  return rotated(inputs.query, inputs.query_norm);
}

// It is documented for latents of 512 with 64 rotary dimensions, and for 32, 64 or 128 heads.
Tensor latent_decode(const Tensor& query, const KvPages& pages, const PagedRows& rows) {
  constexpr uint64_t kFewestHeads = 32;
  const auto heads = static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(query.size(1), kFewestHeads)));
  const Tensors parts =
      ops::padded_to(query, heads, 1).split_with_sizes({pages.keys.size(3), pages.values.size(3)}, 2);
  const auto flat = [](const Tensor& part) { return part.contiguous().view({part.size(0), 1, -1}); };
  return first_result("npu::npu_fused_infer_attention_score", {{"query", flat(parts[1])},
                                                               {"key", pages.values.flatten(2)},
                                                               {"value", pages.values.flatten(2)},
                                                               {"query_rope", flat(parts[0])},
                                                               {"key_rope", pages.keys.flatten(2)},
                                                               {"input_layout", "BSH"},
                                                               {"num_heads", heads},
                                                               {"num_key_value_heads", 1},
                                                               {"scale", ops::attention_scale(query)},
                                                               {"block_table", rows.block_tables},
                                                               {"block_size", pages.keys.size(1)},
                                                               {"actual_seq_lengths_kv", rows.host_lengths}})
      .view(parts[1].sizes())
      .narrow(1, 0, query.size(1));
}

// As BSH, which takes every head size. TND is documented for 128 and 192 only.
Tensor paged_decode(const Tensor& query, const KvPages& pages, const PagedRows& rows) {
  if (pages.are_latent) return latent_decode(query, pages, rows);
  return first_result("npu::npu_fused_infer_attention_score",
                      {{"query", query.contiguous().view({query.size(0), 1, -1})},
                       {"key", pages.keys.flatten(2)},
                       {"value", pages.values.flatten(2)},
                       {"input_layout", "BSH"},
                       {"num_heads", query.size(1)},
                       {"num_key_value_heads", pages.keys.size(2)},
                       {"scale", ops::attention_scale(query)},
                       {"block_table", rows.block_tables},
                       {"block_size", pages.keys.size(1)},
                       {"actual_seq_lengths_kv", rows.host_lengths}})
      .view(query.sizes());
}

Tensor unit_vectors(const Tensor& vectors) {
  const auto size = static_cast<double>(vectors.size(-1));
  return normalized(vectors,
                    {constant(vectors.size(-1), 1 / std::sqrt(size), at::kFloat), kUnitLengthEpsilon / size});
}

Tensor log_decay(const DeltaProjections& x) {
  return constant(1, 0, at::kFloat)
      .addcmul(at::softplus(x.time_step + x.time_step_bias), x.log_decay_rate.exp(), -1);
}

Tensor delta_step(const DeltaProjections& x, const Tensor& states, const Tensor& slots) {
  return first_result("npu::npu_recurrent_gated_delta_rule",
                      {{"query", unit_vectors(x.query)},
                       {"key", unit_vectors(x.key)},
                       {"value", x.value},
                       {"state", states},
                       {"beta", x.beta_logit.sigmoid()},
                       {"g", log_decay(x)},
                       {"scale", ops::attention_scale(x.query)},
                       {"actual_seq_lengths", constant(slots.size(0), 1, at::kInt)},
                       {"ssm_state_indices", slots}});
}

// No op both decays a state and adds an outer product to it. But with S = diag(s) L,
//   decay S + u k^T = diag(u) (k^T + diag(decay s / u) L),
// which is one multiply-add on L, with u as the next s. So a state is read twice and written once, where it
// lies.
Tensor scaled_delta_step(const DeltaProjections& x, const Tensor& states, const Tensor& scales,
                         const Tensor& slots) {
  constexpr double kNearlyZero = 1e-20;  // is added to u, which divides
  // Those three passes cover idle slots too. Where most are idle, seven over a copy of the others cost less.
  const bool in_place = 7 * slots.size(0) >= 3 * states.size(0);
  const auto by_slot = [&](const Tensor& by_row, double where_idle) {
    if (!in_place) return by_row;
    Shape shape = by_row.sizes().vec();
    shape[0] = states.size(0);
    Tensor all = by_row.new_full(shape, where_idle);
    put_rows(all, slots, by_row);
    return all;
  };
  // [n, heads, value size, ...] -> [n, key heads, lines that share one, ...]
  const auto by_key_head = [&](const Tensor& tensor) {
    return tensor.unflatten(1, {x.key.size(1), -1}).flatten(2, 3);
  };

  const Tensor own = in_place ? states : states.index_select(0, slots);
  Tensor lines = by_key_head(own);
  const Tensor vectors = unit_vectors(at::stack({x.key, x.query}, 2).to(at::kFloat));
  const Tensor placed = by_slot(vectors, 0);
  const Tensor products = placed.matmul(lines.mT());
  const Tensor decayed = scales.index_select(0, slots).mul_(log_decay(x).exp_().unsqueeze(2));
  const Tensors recalled = (in_place ? products.index_select(0, slots) : products)
                               .mul_(by_key_head(decayed).unsqueeze(2))
                               .unbind(2);

  const Tensor missed = (by_key_head(x.value) - recalled[0]).view_as(decayed);
  const Tensor correction =
      constant(1, kNearlyZero, at::kFloat).addcmul(missed, x.beta_logit.sigmoid().unsqueeze(2));
  at::addcmul_out(lines, placed.narrow(2, 0, 1), lines,
                  by_key_head(by_slot(decayed / correction, 1)).unsqueeze(3));
  put_rows(scales, slots, correction);
  if (!in_place) put_rows(states, slots, own);

  const Tensor overlap = (vectors.select(2, 0) * vectors.select(2, 1)).sum(2, /*keepdim=*/true);
  const Tensor read =
      recalled[1].addcmul(by_key_head(correction), overlap).mul_(ops::attention_scale(x.query));
  return read.to(x.value.scalar_type()).view(x.value.sizes());
}

ExpertChoice choose_experts(const Tensor& input, const Tensor& router, int64_t per_token, bool normalizes) {
  const auto results = call_vendor_op(
      "npu::npu_moe_gating_top_k_softmax_v2",
      {{"x", ops::router_logits_reference(input, router)}, {"k", per_token}, {"renorm", normalizes ? 1 : 0}});
  return {results[1].toTensor(), results[0].toTensor()};
}

// The op always normalises its weights.
ExpertChoice choose_by_sigmoid(const Tensor& logits, const Tensor& bias, int64_t per_token, bool normalizes,
                               const SigmoidRule& rule) {
  constexpr int64_t kByTwoBest = 1;
  constexpr int64_t kSigmoid = 1;
  const auto results = call_vendor_op("npu::npu_moe_gating_top_k", {{"x", logits},
                                                                    {"k", per_token},
                                                                    {"bias", bias},
                                                                    {"k_group", rule.kept_groups},
                                                                    {"group_count", rule.groups},
                                                                    {"group_select_mode", kByTwoBest},
                                                                    {"norm_type", kSigmoid},
                                                                    {"routed_scaling_factor", rule.scale}});
  const Tensor experts = results[1].toTensor();
  return {experts, normalizes ? results[0].toTensor()
                              : logits.gather(1, experts.to(at::kLong)).sigmoid_().mul_(rule.scale)};
}

// The rows of this range's experts come first. The rest hold anything, and no place refers to them.
Tensor run_experts(const Tensor& input, const ExpertChoice& choice, const ExpertRange& range) {
  constexpr int64_t kNoQuantization = -1;
  constexpr int64_t kAsCounts = 1;
  constexpr int64_t kByTokenWithGaps = 3;
  const auto routed =
      call_vendor_op("npu::npu_moe_init_routing_v2",
                     {{"x", input},
                      {"expert_idx", choice.experts},
                      {"active_num", choice.experts.numel()},
                      {"expert_num", range.of_all},
                      {"active_expert_range", Shape{range.first, range.first + range.count()}},
                      {"expert_tokens_num_flag", true},
                      {"expert_tokens_num_type", kAsCounts},
                      {"quant_mode", kNoQuantization}});
  const auto product = [&](const Tensor& rows, const Tensor& matrices) {
    // One count alone is refused, and is also its group's end.
    return call_vendor_op("npu::npu_grouped_matmul", {{"x", Tensors{rows}},
                                                      {"weight", Tensors{matrices.mT()}},
                                                      {"group_list", routed[2]},
                                                      {"group_list_type", range.count() > 1 ? kAsCounts : 0},
                                                      {"group_type", 0},
                                                      {"split_item", 2}})
        .front()
        .toTensorVector()
        .front();
  };
  const Tensor outputs = product(swiglu(product(routed[0].toTensor(), range.gate_and_up)), range.down);
  return first_result("npu::npu_moe_finalize_routing",
                      {{"expanded_permuted_rows", outputs.unflatten(0, {choice.experts.size(1), -1})},
                       {"skip1", {}},
                       {"skip2", {}},
                       {"bias", {}},
                       {"scales", choice.weights.to(input.scalar_type())},
                       {"expanded_src_to_dst_row", routed[1]},
                       {"export_for_source_row", {}},
                       {"drop_pad_mode", kByTokenWithGaps}});
}

// The op parts tied tokens by their place, so only the least score that it keeps is taken from it.
Tensor last_kept(const Tensor& scores, const DrawRules& rules) {
  // It would ignore such a top-k.
  if (rules.needs.exceeds_large_top_k) {
    backend().report_fallback(
        formatted("npu_top_k_top_p_sample takes no top-k above {}; the vocabulary is sorted instead",
                  DrawNeeds::kLargeTopK));
    return ops::last_kept_reference(scores, rules);
  }
  const Tensor kept =
      call_vendor_op(
          "npu::npu_top_k_top_p_sample",
          {{"logits", scores}, {"top_k", rules.top_k}, {"top_p", rules.top_p}, {"is_need_logits", true}})[1]
          .toTensor();
  return kept.nan_to_num_(0, std::nullopt, /*neginf=*/std::numeric_limits<float>::max())
      .amin(1, /*keepdim=*/true);
}

}  // namespace

// DeltaNet's convolution and gated norm keep their references. Fewer ops would have to round to bf16 between
// them, which doubles the gap to the trainer.
Kernels with_step_kernels(Kernels kernels) {
  kernels.add_norm = {"npu_add_rms_norm", add_norm};
  kernels.store_keys = {"npu_scatter_nd_update_", store_keys};
  kernels.paged_decode = {"npu_fused_infer_attention_score", paged_decode};
  // Up to CANN 9.1 it is documented for bf16 states only, and their rounding shows in the log-probs.
  kernels.delta_step = {"npu_recurrent_gated_delta_rule", delta_step, /*optional=*/true};
  kernels.scaled_delta_step = {"scaled, in place", scaled_delta_step};
  kernels.choose_experts = {"npu_moe_gating_top_k_softmax_v2", choose_experts};
  kernels.choose_by_sigmoid = {"npu_moe_gating_top_k", choose_by_sigmoid};
  kernels.run_experts = {"npu_moe_init_routing_v2", run_experts};
  kernels.last_kept = {"npu_top_k_top_p_sample", last_kept};
  if (host_has_graphs()) kernels.graphs = {"ACL graph", host_graph_pool};
  return kernels;
}

}  // namespace onefold::ascend
