#include "ops/token_scores.h"

#include <limits>

#include <ATen/ops/zeros_like.h>

namespace onefold::ops {

Tensor tempered_logprobs(const Tensor& logits, double temperature) {
  if (temperature == 1) return logits.log_softmax(1, at::kFloat);
  return (logits.to(at::kFloat) / temperature).log_softmax(1);
}

TokenScorer::TokenScorer(const Tensor& logits, const Tensor& targets, const Tensor& cutoffs,
                         double temperature, bool with_entropy)
    : targets_(targets.unsqueeze(1)),
      temperature_(temperature),
      logprobs_(tempered_logprobs(logits, temperature)) {
  const Tensor chosen = logprobs_.gather(1, targets_);
  scores_.logprobs = scores_.full_logprobs = chosen.squeeze(1);
  if (with_entropy) scores_.entropy = logprobs_.exp().mul_(logprobs_).sum(1).neg_();
  if (cutoffs.defined()) {
    const Tensor outside = logprobs_ <= cutoffs.unsqueeze(1);
    support_logprobs_ = logprobs_.masked_fill(outside, -std::numeric_limits<float>::infinity())
                            .scatter_(1, targets_, chosen)
                            .log_softmax(1);
    scores_.logprobs = support_logprobs_.gather(1, targets_).squeeze(1);
  }
}

// With p the softmax: d log p(target) = onehot - p, and d entropy = -p (log p + entropy).
Tensor TokenScorer::logits_gradient(const TokenScores& gradients) && {
  const auto column = [&](const Tensor& gradient) {
    return (gradient.defined() ? gradient / temperature_ : at::zeros_like(scores_.logprobs)).unsqueeze(1);
  };
  const Tensor of_support = column(gradients.logprobs);
  const Tensor of_full = column(gradients.full_logprobs);
  const Tensor of_target = of_support + of_full;

  Tensor factor = support_logprobs_.defined() ? -of_full : -of_target;
  if (gradients.entropy.defined()) {
    factor = (logprobs_ + scores_.entropy.unsqueeze(1)).mul_(-column(gradients.entropy)).add_(factor);
  }
  const Tensor result = logprobs_.exp_().mul_(factor);
  if (support_logprobs_.defined()) result.addcmul_(support_logprobs_.exp_(), of_support, -1);
  return result.scatter_add_(1, targets_, of_target);
}

}  // namespace onefold::ops
