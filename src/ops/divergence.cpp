#include "ops/divergence.h"

#include <cmath>

namespace onefold::ops {
namespace {

Tensor logprobs_of_words(Tensor logits, const DivergenceRule& rule, const VocabularySplit& vocabulary) {
  // Finite, so that a probability of 0 times a difference of two of them is 0.
  constexpr double kNever = -1e9;
  const int64_t first_word =
      vocabulary.group.size() > 1 ? vocabulary.slices[vocabulary.group.rank()].start : 0;
  logits = logits.to(at::kFloat);
  if (rule.temperature != 1) logits.div_(rule.temperature);
  if (const int64_t own_words = std::max<int64_t>(0, rule.words - first_word); own_words < logits.size(1))
    logits.slice(1, own_words).fill_(kNever);
  return vocabulary.log_softmax(logits);
}

}  // namespace

// With p and q the two softmaxes and m their mixture, the gradient of KL(p‖q) is p (log p/q - KL), that of
// KL(q‖p) is p - q, and that of the JSD is (1 - beta) p (log p/m - KL(p‖m)).
Divergence divergence(Tensor student, Tensor teacher, const DivergenceRule& rule,
                      const VocabularySplit& vocabulary) {
  const auto expected = [&](const Tensor& probabilities, const Tensor& values) {
    return vocabulary.group.sum((probabilities * values).sum(1));
  };
  Tensor log_p = logprobs_of_words(std::move(student), rule, vocabulary);
  Tensor log_q = logprobs_of_words(std::move(teacher), rule, vocabulary);
  const Tensor p = log_p.exp();
  Divergence result{.entropy = -expected(p, log_p)};
  const Tensor log_ratio = std::exchange(log_p, {}).sub_(log_q);
  result.reverse_kl = expected(p, log_ratio);

  if (rule.beta == 1) {
    result.value = result.reverse_kl;
    result.gradient = log_ratio.sub_(result.value.unsqueeze(1)).mul_(p);
  } else if (rule.beta == 0) {
    const Tensor& q = log_q.exp_();
    result.value = -expected(q, log_ratio);
    result.gradient = p.sub_(q);
  } else {
    // log m/q = log(beta + (1 - beta) p/q), as a softplus that cannot overflow.
    const Tensor log_m_over_q = log_ratio + std::log((1 - rule.beta) / rule.beta);
    const Tensor bend = log_m_over_q.abs().neg_().exp_().log1p_();
    log_m_over_q.clamp_min_(0).add_(bend).add_(std::log(rule.beta));
    const Tensor of_teacher = -expected(log_q.exp_(), log_m_over_q);
    const Tensor of_student = expected(p, log_ratio.sub_(log_m_over_q));
    result.value = (rule.beta * of_teacher) + ((1 - rule.beta) * of_student);
    result.gradient = log_ratio.sub_(of_student.unsqueeze(1)).mul_(p).mul_(1 - rule.beta);
  }
  if (rule.temperature != 1) result.gradient.div_(rule.temperature);
  return result;
}

}  // namespace onefold::ops
