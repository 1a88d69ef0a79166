#include "rl/advantages.h"

#include <algorithm>
#include <numeric>

namespace onefold {
namespace {

using Values = std::vector<double>;

bool are_equal(const Values& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to()) == values.end();
}

double divisor_of(const Values& values, const AdvantageRule& rule) {
  return values.size() < 2 ? 1 : deviation_of(values) + rule.epsilon;
}

Values advantages_in_group(Values rewards, const AdvantageRule& rule) {
  using Baseline = AdvantageRule::Baseline;
  if (rule.baseline == Baseline::kNone) return rewards;
  // The mean of equal values can round to another value, and that residue would be divided by almost nothing.
  if (are_equal(rewards)) return Values(rewards.size());
  const double mean = mean_of(rewards);
  const double divisor = rule.scale == AdvantageRule::Scale::kGroup ? divisor_of(rewards, rule) : 1;
  const double factor =
      rule.baseline == Baseline::kOthersMean ? ratio(rewards.size(), rewards.size() - 1) : 1;
  for (double& reward : rewards) reward = (reward - mean) * factor / divisor;
  return rewards;
}

}  // namespace

double mean_of(const Values& values) {
  return ratio(std::accumulate(values.begin(), values.end(), 0.0), values.size());
}

double deviation_of(const Values& values) {
  if (are_equal(values)) return 0;
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(ratio(squares, values.size() - 1));
}

bool has_equal_rewards(const AnswerGroup& group) {
  Values rewards;
  for (const Trajectory& answer : group) {
    if (const auto reward = answer.shaped_reward()) rewards.push_back(*reward);
  }
  return are_equal(rewards);
}

void assign_advantages(std::span<AnswerGroup> groups, const AdvantageRule& rule,
                       std::span<const double> penalties) {
  Values rewards;
  Values advantages;
  size_t number = 0;
  for (const AnswerGroup& group : groups) {
    Values own;
    for (const Trajectory& answer : group) {
      const double penalty = penalties.empty() ? 0 : penalties[number++];
      if (const auto reward = answer.shaped_reward()) own.push_back(*reward - penalty);
    }
    std::ranges::copy(own, std::back_inserter(rewards));
    std::ranges::copy(advantages_in_group(own, rule), std::back_inserter(advantages));
  }
  const double divisor =
      rule.needs_whole_round()
          ? divisor_of(rule.scale == AdvantageRule::Scale::kRound ? rewards : advantages, rule)
          : 1;
  auto next = advantages.begin();
  for (AnswerGroup& group : groups) {
    for (Trajectory& answer : group) answer.advantage = answer.raw_reward ? *next++ / divisor : 0;
  }
}

double overlong_penalty(int64_t length, int64_t max_length, int64_t buffer) {
  return ratio(std::min<int64_t>(0, max_length - buffer - length), buffer);
}

}  // namespace onefold
