#pragma once

#include "rl/experience.h"
#include "rl/kl.h"

namespace onefold {

// From an answer's advantage to one for each token, as in REINFORCE++. docs/grpo.md gives the formulas.
struct TokenAdvantageRule {
  bool needs_old_logprobs() const { return kl_coefficient != 0 || teacher_coefficient != 0; }

  double kl_coefficient = 0;
  KlEstimator kl_estimator = KlEstimator::kK1;
  std::optional<double> discount;  // with one, a token gets the sum of the rewards from it on
  double teacher_coefficient = 0;
  bool whitens = false;
};

// Gives each its stream of advantages. They are all of the round's that are trained.
void assign_token_advantages(const std::vector<Experience*>& experiences, const TokenAdvantageRule& rule);

}  // namespace onefold
