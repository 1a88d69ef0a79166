#pragma once

#include "rl/advantages.h"
#include "rl/policy_objective.h"
#include "rl/round.h"
#include "rl/teacher.h"
#include "rl/token_advantages.h"

namespace onefold {

// From a round's rewards to its loss. Each --advantage-estimator is one choice of these.
struct Algorithm {
  bool needs_reference() const {
    return loss.kl_coefficient != 0 || answer_kl != 0 || (by_token && by_token->kl_coefficient != 0);
  }
  // Whether advantages depend on the policy's own log-probs, which the first step otherwise need not measure.
  bool needs_old_logprobs() const { return answer_kl != 0 || (by_token && by_token->needs_old_logprobs()); }
  bool needs_whole_round() const { return advantages.needs_whole_round() || answer_kl != 0 || by_token; }

  AdvantageRule advantages;
  double answer_kl = 0;  // the weight with which an answer's summed KL comes off its reward
  std::optional<TokenAdvantageRule> by_token;
  PolicyLossConfig loss;
  // With one, the loss is the teacher's divergence over the whole vocabulary, and none of the above.
  std::optional<double> distillation_beta;
};

struct RoundModels {
  const Decoder& policy;
  const Reference* reference;  // null without a KL term
  const Teacher* teacher;      // or null
};

// Adds groups to the round, with their advantages and all that must be measured on them before any update.
// `prompt_of` gives a group's prompt.
void add_to_round(Round& round, std::vector<AnswerGroup>& groups, bool completes_round,
                  const Algorithm& algorithm, const RoundModels& models,
                  const std::function<Prompt(int64_t group)>& prompt_of);

}  // namespace onefold
