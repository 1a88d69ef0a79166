#pragma once

#include "rollout/trajectory.h"

namespace onefold {

// From rewards to one advantage an answer. Failed samples count in no mean or deviation.
struct AdvantageRule {
  enum class Baseline : uint8_t { kGroupMean, kOthersMean, kNone };
  // The standard deviation that divides it: of the group's or the round's rewards, or of the round's
  // advantages.
  enum class Scale : uint8_t { kGroup, kRound, kAdvantages, kNone };

  bool needs_whole_round() const { return scale == Scale::kRound || scale == Scale::kAdvantages; }

  Baseline baseline = Baseline::kGroupMean;
  Scale scale = Scale::kGroup;
  double epsilon = 1e-6;  // added to that deviation
};

// `penalties` come off the rewards. There is one for each answer in turn, or none.
void assign_advantages(std::span<AnswerGroup> groups, const AdvantageRule& rule,
                       std::span<const double> penalties = {});

double mean_of(const std::vector<double>& values);
// With n - 1, and exactly 0 for equal values.
double deviation_of(const std::vector<double>& values);

// Whether the group has nothing to teach.
bool has_equal_rewards(const AnswerGroup& group);

// DAPO's soft limit: 0 until the last `buffer` tokens, then falling to -1 at `max_length`.
double overlong_penalty(int64_t length, int64_t max_length, int64_t buffer);

}  // namespace onefold
