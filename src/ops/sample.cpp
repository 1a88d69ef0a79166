#include "ops/sample.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/threshold_backward.h>

#include "device/backend.h"
#include "ops/keyed_noise.h"

namespace onefold::ops {
namespace {

Tensor exponential_noise(const Tensor& keys, int64_t columns) {
  const Tensor uniform = keyed_noise(keys, columns).to(at::kFloat).add_(0.5).div_(kNoiseRange);
  return uniform.clamp_max_(kLargestUniform).neg_().log1p_().neg_();
}

struct Winner {
  Tensor token;  // [rows, 1]
  Tensor total;  // of the weights
};

Winner race(const Tensor& weights, const Tensor& keys) {
  const int64_t vocabulary = weights.size(1);
  const int64_t groups = ceil_div(vocabulary, kTokensPerGroup);
  const int64_t missing = (groups * kTokensPerGroup) - vocabulary;
  const Tensor grouped = (missing == 0 ? weights : at::constant_pad_nd(weights, {0, missing}))
                             .view({-1, groups, kTokensPerGroup});
  const Tensor noise = exponential_noise(keys, kTokensPerGroup + groups);
  const Tensor of_groups = grouped.sum(2);
  const Tensor group = (of_groups / noise.slice(1, kTokensPerGroup)).argmax(1, /*keepdim=*/true);
  const Tensor of_tokens = grouped.gather(1, group.unsqueeze(2).expand({-1, 1, kTokensPerGroup})).squeeze(1);
  const Tensor id = (of_tokens / noise.slice(1, 0, kTokensPerGroup)).argmax(1, /*keepdim=*/true);
  return {id.add(group, kTokensPerGroup).clamp_max_(vocabulary - 1), of_groups.sum(1, /*keepdim=*/true)};
}

// [rows, 1]: the negative value that is nearest to 0, or kKeepAll. Read as an integer it is the least of all,
// which saves the passes of masking the others.
Tensor nearest_below_zero(const Tensor& values) {
  const Tensor nearest = values.view(at::kInt).amin(1, /*keepdim=*/true).view(at::kFloat);
  return nearest.masked_fill(nearest >= 0, kKeepAll).clamp_min_(kKeepAll);
}

}  // namespace

void include_rule(DrawNeeds& needs, const SamplingRule& rule) {
  needs.greedy = needs.greedy || rule.is_greedy();
  needs.truncates = needs.truncates || rule.truncates();
  needs.exceeds_large_top_k |= rule.truncates() && rule.top_k > DrawNeeds::kLargeTopK;
}

Tensor last_kept_reference(const Tensor& scores, const DrawRules& rules) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Tensor best = std::get<0>(scores.topk(scores.size(1), 1));
  const Tensor top_k = rules.top_k.unsqueeze(1);
  const Tensor top_p = rules.top_p.unsqueeze(1);
  const Tensor beyond_k = (at::arange(scores.size(1), top_k.options()) >= top_k).logical_and_(top_k > 0);
  const Tensor shares = best.masked_fill(beyond_k, -kInfinity).softmax(1);
  const Tensor beyond_p = (shares.cumsum(1).sub_(shares) >= top_p).logical_and_(top_p < 1);
  return best.masked_fill_(beyond_k.logical_or_(beyond_p), kInfinity).amin(1, /*keepdim=*/true);
}

Tensor draw_reference(const Tensor& logits, const DrawRules& rules) {
  const Tensor parts = in_parts(logits);
  Tensor tempered = parts.new_empty(parts.sizes(), at::kFloat);
  const Tensor scores = at::mul_out(tempered, parts, rules.inverse_temperature.view({-1, 1, 1})).flatten(1);
  const Tensor probabilities = scores.softmax(1);
  Tensor weights = probabilities;
  Tensor last_kept;
  Tensor gap;  // down from there to the first dropped token
  if (rules.needs.truncates) {
    last_kept =
        backend().kernels().last_kept.or_else(last_kept_reference)(scores, rules).clamp_min(kKeepAll / 4);
    const Tensor margins = scores - last_kept;
    gap = nearest_below_zero(margins);
    // The probabilities where the margin is not negative, in one pass.
    weights = at::threshold_backward(probabilities, margins, -std::numeric_limits<float>::min());
  }

  auto [token, total] = race(weights, rules.keys);
  if (rules.needs.greedy)
    token = token.where(rules.greedy.unsqueeze(1) == 0, scores.argmax(1, /*keepdim=*/true));
  const Tensor of_vocabulary = probabilities.gather(1, token).log_();
  const Tensor logprob = (of_vocabulary - total.log_()).clamp_max_(0);
  const Tensor cutoff =
      gap.defined() ? last_kept.add(gap, 0.5).sub_(scores.gather(1, token)).add_(of_vocabulary) : logprob;
  return at::cat({token.to(at::kFloat), logprob, cutoff}, 1);
}

Tensor draw(const Tensor& logits, const DrawRules& rules) {
  return backend().kernels().draw.or_else(draw_reference)(logits, rules);
}

}  // namespace onefold::ops
