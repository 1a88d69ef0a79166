#include "rl/rewards.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "rl/builtin_rewards.h"

namespace onefold {

void Rewards::add(const std::string& name, double weight, std::unique_ptr<RewardFunction> function) {
  const bool taken = function && std::ranges::find(entries_, name, &Entry::name) != entries_.end();
  entries_.push_back(
      {taken ? formatted("{}_{}", name, entries_.size() + 1) : name, weight, std::move(function)});
}

bool Rewards::has_builtin() const {
  return std::ranges::any_of(entries_, [](const Entry& entry) { return !entry.function; });
}

std::vector<Rewarded> Rewards::score(const Json& samples) const {
  std::vector<Rewarded> results(samples.size());
  for (const Entry& entry : entries_) {
    std::vector<Verdict> verdicts =
        entry.function ? entry.function->score(samples) : std::vector<Verdict>(samples.size());
    for (size_t i = 0; i < samples.size(); ++i) {
      Rewarded& result = results[i];
      auto& [reward, failure] = verdicts.at(i);
      if (!entry.function) {
        Grade graded = grade(entry.name, samples[i]["response"].get<std::string>(), samples[i]["label"]);
        reward = graded.reward;
        if (!result.answer) result.answer = std::move(graded.answer);
      }
      if (reward && !std::isfinite(*reward)) failure = formatted("it returned {}", *reward);
      if (!failure.empty()) {
        result.failure = entry.name + ": " + failure;
      } else if (reward) {
        result.by_name[entry.name] = *reward;
        result.reward = result.reward.value_or(0) + (entry.weight * *reward);
      }
    }
  }
  for (Rewarded& result : results) {
    if (!result.reward && result.failure.empty()) result.failure = "every function returned None";
    if (!result.failure.empty()) result.reward.reset();
  }
  return results;
}

void report_failures(const std::vector<Rewarded>& results) {
  const auto failed = [](const Rewarded& result) { return !result.reward; };
  const int64_t failures = std::ranges::count_if(results, failed);
  if (failures == 0) return;
  const std::string& first = std::ranges::find_if(results, failed)->failure;
  if (failures == std::ssize(results)) {
    throw RewardFailure(
        formatted("the reward failed on every one of {}, first in {}; fix the function, or raise "
                  "--reward-timeout if it is slow",
                  counted(failures, "sample"), first));
  }
  warn("the reward failed on {} of {} samples, first in {}", failures, results.size(), first);
}

}  // namespace onefold
