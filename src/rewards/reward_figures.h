#pragma once

#include "base/estimate.h"
#include "rewards/reward_tally.h"
#include "rollout/trajectory.h"

namespace onefold {

// The chance that k of a group's answers, drawn without replacement, hold a right one.
double pass_at_k(int64_t right, int64_t answers, int64_t k);

// What answers have scored. A mean leaves out the samples that failed, so each comes with the share that it
// covers. For pass@k such a sample is wrong.
class RewardFigures {
 public:
  // The suffixes of the metrics that these rewards may give.
  static std::vector<std::string> comparable_names(const std::vector<std::string>& rewards,
                                                   int64_t group_size);

  // Of the answers to a run's `rewards`.
  RewardFigures(const std::vector<AnswerGroup>& groups, const std::vector<std::string>& rewards);

  // `prefix` for the weighted sum and `prefix`/reward/NAME for each reward; under each /scored_ratio, the
  // interval over prompts, any extra keys, and
  // where the reward is right-or-wrong /pass@k. The sum has pass@k only if it is of one reward.
  Json metrics(const std::string& prefix) const;
  // "mean reward 0.4100 (100% of 200 scored), pass@1 0.4100", and a line for each of several rewards.
  std::string text() const;
  // The same with a line for every reward, which has its failures.
  std::string text(const RewardTally& tally) const;

 private:
  struct Figures {
    void add_to(Json& metrics, const std::string& name) const;
    std::string text() const;

    Estimate mean;
    Mean scored;
    std::map<std::string, Estimate> extras;  // by key
    std::map<int64_t, Mean> passes;          // by k
  };

  static Figures figures_of(const std::string& reward, const std::vector<AnswerGroup>& groups);

  Figures sum_;
  std::map<std::string, Figures> by_name_;
};

}  // namespace onefold
