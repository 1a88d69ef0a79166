#include "ops/step.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include "device/backend.h"
#include "ops/attention.h"
#include "ops/delta_rule.h"
#include "ops/expert_dispatch.h"
#include "ops/grouped_linear.h"
#include "ops/rms_norm.h"
#include "ops/router.h"
#include "ops/rows.h"
#include "ops/swiglu.h"

namespace onefold::ops {
namespace {

// As training does it. A choice outside the range goes to the nearest expert within it, and weighs nothing.
Tensor run_experts_by_groups(const Tensor& input, const ExpertChoice& choice, const ExpertRange& range) {
  const Tensor wanted = choice.experts - range.first;
  const Tensor own = wanted.clamp(0, range.count() - 1);
  const ExpertDispatch dispatch(own.to(at::kLong), range.count(), Group());
  const auto product = [&](const Tensor& rows, const Tensor& matrices, const ExpertUpdate& update) {
    return grouped_linear(rows, {matrices}, dispatch.ends(), {{update.a}, {update.b}, update.scale});
  };
  const Tensor activations =
      swiglu(product(dispatch.to_experts(input), range.gate_and_up, range.gate_and_up_update));
  return dispatch.combine(product(activations, range.down, range.down_update),
                          choice.weights.masked_fill(own != wanted, 0));
}

}  // namespace

Tensors add_norm(const Tensor& residual, const Tensor& branch, const NormWeight& norm) {
  return backend().kernels().add_norm.or_else(add_norm_reference)(residual, branch, norm);
}

Tensors add_norm_reference(const Tensor& residual, const Tensor& branch, const NormWeight& norm) {
  const Tensor sum = residual + branch;
  return {sum, rms_norm(sum, norm)};
}

Tensor store_keys(const AttentionInputs& inputs, const KvPages& pages, const Tensor& slots) {
  return backend().kernels().store_keys.or_else(store_keys_reference)(inputs, pages, slots);
}

Tensor store_keys_reference(const AttentionInputs& inputs, const KvPages& pages, const Tensor& slots) {
  const AttentionHeads heads = rotated_heads(inputs);
  put_rows(pages.keys.flatten(0, 1), slots, heads.key);
  put_rows(pages.values.flatten(0, 1), slots, heads.value);
  return heads.query;
}

void store_latents(const Tensor& key, const Tensor& latent, const KvPages& pages, const Tensor& slots) {
  const Tensor places = slots.to(at::kLong);
  put_rows(pages.keys.flatten(0, 1), places, key);
  put_rows(pages.values.flatten(0, 1), places, latent);
}

Tensor conv_step(const Tensor& input, const Tensor& weight, const Tensor& windows, const Tensor& slots) {
  return backend().kernels().conv_step.or_else(conv_step_reference)(input, weight, windows, slots);
}

Tensor conv_step_reference(const Tensor& input, const Tensor& weight, const Tensor& windows,
                           const Tensor& slots) {
  const Tensor taps = at::cat({windows.index_select(0, slots), input.unsqueeze(1)}, 1);
  put_rows(windows, slots, taps.slice(1, 1));
  return at::silu((taps * weight.squeeze(1).t().to(at::kFloat)).sum(1)).to(input.scalar_type());
}

Tensor delta_step(const DeltaProjections& inputs, const Tensor& states, const Tensor& scales,
                  const Tensor& slots) {
  const Kernels& kernels = backend().kernels();
  if (!kernels.delta_step && kernels.scaled_delta_step)
    return kernels.scaled_delta_step.run(inputs, states, scales, slots);
  return kernels.delta_step.or_else(delta_step_reference)(inputs, states, slots);
}

// With S' = decay S + u k^T, the output S' q needs only S q, so one product reads the state for both vectors.
Tensor delta_step_reference(const DeltaProjections& inputs, const Tensor& states, const Tensor& slots) {
  const DeltaInputs x = activated(inputs);
  const int64_t key_heads = x.key.size(1);
  const auto by_key_head = [&](const Tensor& tensor) { return tensor.unflatten(1, {key_heads, -1}); };
  // [rows, key heads, key size, 2]
  Tensor vectors = at::stack({x.key, x.query}, 3).to(at::kFloat);
  vectors = vectors * vectors.square().sum(2, /*keepdim=*/true).add_(kUnitLengthEpsilon).rsqrt_();
  const Tensor key = vectors.select(3, 0).unsqueeze(2);
  const Tensor overlap = (key * vectors.select(3, 1).unsqueeze(2)).sum(3, /*keepdim=*/true);

  const Tensor own = states.index_select(0, slots).mul_(x.log_decay.exp().unsqueeze(2).unsqueeze(3));
  // Each [rows, key heads, heads sharing one, value size]
  const Tensors recalled =
      by_key_head(own).flatten(2, 3).matmul(vectors).unflatten(2, {-1, own.size(2)}).unbind(4);
  const Tensor correction = (by_key_head(x.value) - recalled[0]).mul_(by_key_head(x.beta).unsqueeze(3));
  by_key_head(own).addcmul_(correction.unsqueeze(4), key.unsqueeze(3));
  put_rows(states, slots, own);
  const Tensor read =
      recalled[1].addcmul(correction, overlap).div_(std::sqrt(static_cast<double>(own.size(3))));
  return read.flatten(1, 2).to(x.value.scalar_type()).contiguous();
}

ExpertChoice choose_experts(const Tensor& input, const Tensor& router, int64_t per_token, bool normalizes) {
  return backend().kernels().choose_experts.or_else(choose_experts_reference)(input, router, per_token,
                                                                              normalizes);
}

ExpertChoice choose_experts_reference(const Tensor& input, const Tensor& router, int64_t per_token,
                                      bool normalizes) {
  const auto [probabilities, ranking] =
      router_logits(input, {router}).softmax(1).sort(/*stable=*/true, 1, /*descending=*/true);
  const Tensor weights = probabilities.narrow(1, 0, per_token).contiguous();
  return {ranking.narrow(1, 0, per_token).to(at::kInt).contiguous(),
          normalizes ? weights / weights.sum(1, /*keepdim=*/true) : weights};
}

ExpertChoice choose_by_sigmoid(const Tensor& logits, const Tensor& bias, int64_t per_token, bool normalizes,
                               const SigmoidRule& rule) {
  return backend().kernels().choose_by_sigmoid.or_else(choose_by_sigmoid_reference)(logits, bias, per_token,
                                                                                    normalizes, rule);
}

ExpertChoice choose_by_sigmoid_reference(const Tensor& logits, const Tensor& bias, int64_t per_token,
                                         bool normalizes, const SigmoidRule& rule) {
  const Tensor scores = logits.sigmoid();
  const Tensor experts = best_of(scores, bias, per_token, rule);
  return {experts.to(at::kInt), sigmoid_weights(scores.gather(1, experts), normalizes, rule)};
}

Tensor run_experts(const Tensor& input, const ExpertChoice& choice, const ExpertRange& range) {
  const Kernels& kernels = backend().kernels();
  const bool is_adapted = range.gate_and_up_update.a.defined() || range.down_update.a.defined();
  if (kernels.run_experts && !is_adapted) return kernels.run_experts.run(input, choice, range);
  // Without their own kernel, grouped products wait for the device.
  const bool may_group = kernels.grouped_product || !kernels.graphs;
  return (may_group ? run_experts_by_groups : run_experts_reference)(input, choice, range);
}

Tensor run_experts_reference(const Tensor& input, const ExpertChoice& choice, const ExpertRange& range) {
  const Tensor own = at::arange(range.first, range.first + range.count(), choice.experts.options());
  // [experts, rows, 1]
  const Tensor weights = ((choice.experts == own.view({-1, 1, 1})) * choice.weights).sum(2, /*keepdim=*/true);
  const auto product = [](const Tensor& rows, const Tensor& matrices, const ExpertUpdate& update) {
    const Tensor plain = rows.bmm(matrices.mT());
    return update.a.defined() ? plain.add(rows.bmm(update.a.mT()).bmm(update.b.mT()), update.scale) : plain;
  };
  const Tensor widened =
      product(input.expand({range.count(), -1, -1}), range.gate_and_up, range.gate_and_up_update);
  const Tensor activations = swiglu(widened.flatten(0, 1)).unflatten(0, {range.count(), -1});
  return (product(activations, range.down, range.down_update) * weights).sum(0).to(input.scalar_type());
}

}  // namespace onefold::ops
