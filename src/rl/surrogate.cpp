#include "rl/surrogate.h"

namespace onefold {

Surrogate::Result Surrogate::of(const Tensor& logprobs, const Tensor& policy_ratio,
                                const Tensor& advantages) const {
  const auto nowhere = [&] { return logprobs.new_zeros(logprobs.sizes(), at::kBool); };
  if (kind == Kind::kReinforce) return {-advantages * logprobs, nowhere()};
  if (kind == Kind::kSapo) {
    const Tensor temperature = advantages.new_full(advantages.sizes(), negative_temperature)
                                   .masked_fill_(advantages > 0, positive_temperature);
    return {-advantages * (temperature * (policy_ratio - 1)).sigmoid() * 4 / temperature, nowhere()};
  }
  const Tensor bounded = policy_ratio.clamp(1 - clip_low, 1 + clip_high);
  if (kind == Kind::kCispo) return {-bounded.detach() * advantages * logprobs, bounded != policy_ratio};
  const Tensor unclipped = -policy_ratio * advantages;
  const Tensor clipped = -bounded * advantages;
  const Tensor is_clipped = clipped > unclipped;
  const Tensor loss = clipped.where(is_clipped, unclipped);
  if (!dual_clip) return {loss, is_clipped};
  const Tensor is_capped = (advantages < 0).logical_and(policy_ratio > *dual_clip);
  return {(-*dual_clip * advantages).where(is_capped, loss), is_clipped.logical_or(is_capped)};
}

}  // namespace onefold
