#include "ops/router.h"

#include <limits>

#include <ATen/ops/arange.h>

#include "device/backend.h"

namespace onefold::ops {

Tensor router_logits(const Tensor& input, const Weight& weight) {
  return backend().kernels().router_logits.or_else(router_logits_reference)(input, tracked(weight));
}

Tensor router_logits_reference(const Tensor& input, const Tensor& weight) {
  return input.to(at::kFloat).mm(weight.to(at::kFloat).t());
}

Tensor best_of(const Tensor& scores, int64_t count) {
  return std::get<1>(scores.detach().sort(/*stable=*/true, 1, /*descending=*/true))
      .narrow(1, 0, count)
      .contiguous();
}

Tensor best_of(const Tensor& scores, const Tensor& bias, int64_t count, const SigmoidRule& rule) {
  const Tensor biased = scores.detach() + bias;
  if (rule.kept_groups == rule.groups) return best_of(biased, count);
  const Tensor by_group = biased.unflatten(1, {rule.groups, -1});
  const Tensor kept = best_of(std::get<0>(by_group.topk(2)).sum(2), rule.kept_groups);
  const Tensor is_kept =
      (kept.unsqueeze(1) == at::arange(rule.groups, kept.options()).unsqueeze(1)).any(2, /*keepdim=*/true);
  return best_of(
      by_group.masked_fill(is_kept.logical_not(), -std::numeric_limits<float>::infinity()).flatten(1), count);
}

Tensor sigmoid_weights(const Tensor& chosen, bool normalizes, const SigmoidRule& rule) {
  return (normalizes ? chosen / (chosen.sum(1, /*keepdim=*/true) + kSigmoidSumEpsilon) : chosen) * rule.scale;
}

}  // namespace onefold::ops
