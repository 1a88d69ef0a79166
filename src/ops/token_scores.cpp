#include "ops/token_scores.h"

#include <limits>

#include <ATen/ops/zeros_like.h>

#include "device/backend.h"

namespace onefold::ops {

Tensor tempered_logprobs(const Tensor& logits, double temperature, const VocabularySplit& vocabulary) {
  return vocabulary.log_softmax(temperature == 1 ? logits : logits.to(at::kFloat) / temperature);
}

TokenScorer::TokenScorer(const Tensor& logits, const Tensor& targets, const Tensor& cutoffs,
                         double temperature, bool with_entropy, const VocabularySplit& vocabulary)
    : targets_(vocabulary.find(targets.unsqueeze(1))),
      temperature_(temperature),
      logprobs_(tempered_logprobs(logits, temperature, vocabulary)) {
  const auto of_targets = [&](const Tensor& all) {
    return vocabulary.group.sum(own_only(all.gather(1, targets_.index))).squeeze(1);
  };
  scores_.logprobs = scores_.full_logprobs = of_targets(logprobs_);
  if (with_entropy) scores_.entropy = vocabulary.group.sum(logprobs_.exp().mul_(logprobs_).sum(1)).neg_();
  if (!cutoffs.defined()) return;

  const Tensor support =
      logprobs_.masked_fill(logprobs_ <= cutoffs.unsqueeze(1), -std::numeric_limits<float>::infinity());
  Tensor at_targets = logprobs_.gather(1, targets_.index);
  if (targets_.is_foreign.defined())
    at_targets = support.gather(1, targets_.index).where(targets_.is_foreign, at_targets);
  support_logprobs_ = vocabulary.log_softmax(support.scatter_(1, targets_.index, at_targets));
  scores_.logprobs = of_targets(support_logprobs_);
}

Tensor TokenScorer::own_only(const Tensor& by_target) const {
  return targets_.is_foreign.defined() ? by_target.masked_fill(targets_.is_foreign, 0) : by_target;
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
  return result.scatter_add_(1, targets_.index, own_only(of_target));
}

ScoredLogits::ScoredLogits(const Tensor& logits, const Tensor& targets, const Tensor& cutoffs,
                           double temperature, bool with_entropy, const VocabularySplit& vocabulary)
    : temperature_(temperature), with_entropy_(with_entropy) {
  const Kernels& kernels = backend().kernels();
  const bool has_kernels = kernels.token_scores && kernels.logits_gradient;
  if (!has_kernels || cutoffs.defined() || vocabulary.group.size() > 1) {
    if (has_kernels) {
      backend().report_fallback(
          "the log-prob kernel takes neither top-p, top-k nor tensor parallelism; its reference runs "
          "instead");
    }
    reference_.emplace(logits, targets, cutoffs, temperature, with_entropy, vocabulary);
    return;
  }
  logits_ = logits.contiguous();
  targets_ = targets.contiguous();
  scores_ = kernels.token_scores.run(logits_, targets_, temperature);
}

TokenScores ScoredLogits::scores() const {
  if (reference_) return reference_->scores();
  return {scores_[0], scores_[0], with_entropy_ ? scores_[1] : Tensor()};
}

Tensor ScoredLogits::gradient(const TokenScores& gradients) && {
  if (reference_) return std::move(*reference_).logits_gradient(gradients);
  const Tensor both = at::zeros_like(scores_);
  for (const auto& [row, gradient] :
       {std::pair{0, gradients.logprobs}, {0, gradients.full_logprobs}, {1, gradients.entropy}}) {
    if (gradient.defined()) both[row].add_(gradient);
  }
  return backend().kernels().logits_gradient.run(std::exchange(logits_, {}), targets_, temperature_, scores_,
                                                 both);
}

}  // namespace onefold::ops
