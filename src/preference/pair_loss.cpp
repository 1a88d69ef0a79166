#include "preference/pair_loss.h"

#include <ATen/ops/softplus.h>

namespace onefold {
namespace {

Tensor lead_of_chosen(const Tensor& both) { return both.select(1, 0) - both.select(1, 1); }

Tensor negative_log_sigmoid(const Tensor& values) { return at::softplus(-values); }

Tensor log_odds(const Tensor& logprobs) {
  // An answer that is certain has no finite odds.
  constexpr double kSurest = -1e-7;
  return logprobs - (-logprobs.clamp_max(kSurest).expm1()).log();
}

}  // namespace

Tensor PairLoss::rewards(const Inputs& inputs) const {
  if (kind == PairLossKind::kRewardModel) return inputs.scores;
  return beta * (needs_reference() ? inputs.scores - inputs.reference : inputs.scores / inputs.lengths);
}

Tensor PairLoss::of(const Inputs& inputs) const {
  const auto& [scores, reference, lengths, margins] = inputs;
  if (kind == PairLossKind::kIpo)
    return (lead_of_chosen((scores - reference) / lengths) - (0.5 / beta)).square();
  if (kind == PairLossKind::kOrpo)
    return beta * negative_log_sigmoid(lead_of_chosen(log_odds(scores / lengths)));
  const Tensor lead = lead_of_chosen(rewards(inputs));
  if (kind == PairLossKind::kSigmoid) return negative_log_sigmoid(lead);
  if (kind == PairLossKind::kSimpo) return negative_log_sigmoid(lead - simpo_gamma);
  return negative_log_sigmoid(lead - margins) + (centering * scores.sum(1).square());
}

}  // namespace onefold
