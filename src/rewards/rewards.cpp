#include "rewards/rewards.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "rewards/builtin_rewards.h"

namespace onefold {
namespace {

void add_verdict(Rewarded& result, const std::string& name, double weight, const Verdict& verdict) {
  if (!verdict.reward) {
    if (!verdict.failure.empty()) result.failure = name + ": " + verdict.failure;
  } else if (!std::isfinite(*verdict.reward)) {
    result.failure = formatted("{}: it returned {}", name, *verdict.reward);
  } else {
    result.by_name[name] = *verdict.reward;
    result.reward = result.reward.value_or(0) + (weight * *verdict.reward);
  }
}

class EpisodesOwnReward final : public RewardFunction {
 public:
  explicit EpisodesOwnReward(std::string fingerprint) : fingerprint_(std::move(fingerprint)) {}

  std::vector<Verdict> score(const Json& samples) override {
    std::vector<Verdict> verdicts(samples.size());
    for (size_t i = 0; i < samples.size(); ++i) {
      if (const Json& given = member(samples[i], "episode_reward"); given.is_number())
        verdicts[i].reward = given.get<double>();
    }
    return verdicts;
  }
  std::string fingerprint() const override { return fingerprint_; }

 private:
  std::string fingerprint_;
};

class ScoredLater final : public RewardFunction {
 public:
  explicit ScoredLater(std::string fingerprint) : fingerprint_(std::move(fingerprint)) {}

  std::vector<Verdict> score(const Json& samples) override { return {samples.size(), {.reward = 0}}; }
  std::string fingerprint() const override { return fingerprint_; }

 private:
  std::string fingerprint_;
};

}  // namespace

void Rewards::add_reward_model(const std::string& fingerprint) {
  if (std::ranges::count(entries_, kRewardModel, &Entry::name) > 0)
    refuse("a reward function has the name {}, which --reward-model's scores have; rename it", kRewardModel);
  add(kRewardModel, 1, std::make_unique<ScoredLater>(fingerprint));
}

void Rewards::add_episodes_own(const std::string& name, const std::string& fingerprint) {
  add(name, 1, std::make_unique<EpisodesOwnReward>(fingerprint));
}

void Rewards::add(const std::string& name, double weight, std::unique_ptr<RewardFunction> function) {
  const bool taken = function && std::ranges::find(entries_, name, &Entry::name) != entries_.end();
  entries_.push_back(
      {taken ? formatted("{}_{}", name, entries_.size() + 1) : name, weight, std::move(function)});
}

std::vector<std::string> Rewards::names() const {
  std::vector<std::string> names;
  std::ranges::transform(entries_, std::back_inserter(names), &Entry::name);
  return names;
}

Json Rewards::fingerprints() const {
  Json all = Json::object();
  for (const Entry& entry : entries_) {
    if (entry.function) all[entry.name] = entry.function->fingerprint();
  }
  return all;
}

std::vector<Verdict> Rewards::grade_builtin(const std::string& name, const Json& samples,
                                            std::vector<Rewarded>& results) const {
  std::vector<Verdict> verdicts;
  std::vector<MathVerifier::Pair> open_pairs;
  std::vector<size_t> their_samples;
  for (size_t i = 0; i < samples.size(); ++i) {
    Grade graded = grade(name, samples[i]["response"].get<std::string>(), samples[i]["label"]);
    verdicts.push_back({graded.reward});
    for (std::string& label : graded.open_labels) {
      open_pairs.emplace_back(graded.answer.value_or(""), std::move(label));
      their_samples.push_back(i);
    }
    if (!results[i].answer) results[i].answer = std::move(graded.answer);
    results[i].unanswered = !results[i].answer;
  }
  if (open_pairs.empty()) return verdicts;
  const auto compared = verifier_->compare(open_pairs);
  for (size_t pair = 0; pair < open_pairs.size(); ++pair) {
    const Verdict& verdict = compared.at(open_pairs[pair]);
    const size_t i = their_samples[pair];
    results[i].timed_out |= verdict.was_cut_short;
    if (verdict.reward != 0 && verdicts[i].reward != 1) verdicts[i] = verdict;
  }
  return verdicts;
}

std::vector<Rewarded> Rewards::score(const Json& samples) const {
  std::vector<Rewarded> results(samples.size());
  for (const auto& [name, weight, function] : entries_) {
    const std::vector<Verdict> verdicts =
        function ? function->score(samples) : grade_builtin(name, samples, results);
    for (size_t i = 0; i < samples.size(); ++i) add_verdict(results[i], name, weight, verdicts.at(i));
  }
  for (Rewarded& result : results) {
    if (!result.reward && result.failure.empty()) result.failure = "every function returned None";
    if (!result.failure.empty()) result.reward.reset();
  }
  return results;
}

void RewardTally::add(const Rewarded& result) {
  ++samples_;
  if (result.unanswered) ++unanswered_;
  if (result.timed_out) ++timeouts_;
  if (!result.reward && failures_++ == 0) first_failure_ = result.failure;
}

void RewardTally::add(const RewardTally& other) {
  if (failures_ == 0) first_failure_ = other.first_failure_;
  samples_ += other.samples_;
  unanswered_ += other.unanswered_;
  timeouts_ += other.timeouts_;
  failures_ += other.failures_;
  if (failed_episodes_ == 0) first_failed_episode_ = other.first_failed_episode_;
  failed_episodes_ += other.failed_episodes_;
}

void RewardTally::add_failed_episode(const std::string& reason) {
  ++samples_;
  if (failed_episodes_++ == 0) first_failed_episode_ = reason;
}

void RewardTally::report_failed_episodes(bool forgives_all) const {
  if (failed_episodes_ == 0) return;
  if (failed_episodes_ == samples_ && !forgives_all)
    throw RewardFailure(formatted("every one of {} failed; the first: {}", counted(samples_, "episode"),
                                  first_failed_episode_));
  warn("{} of {} episodes failed, and have no reward; the first: {}", failed_episodes_, samples_,
       first_failed_episode_);
}

void RewardTally::report_failures(bool forgives_all) const {
  if (timeouts_ > 0)
    warn("Math-Verify ran out of time on {} of {} answers, which count as wrong", timeouts_, samples_);
  report_failed_episodes(forgives_all);
  if (failures_ == 0) return;
  if (all_failed() && !forgives_all) {
    throw RewardFailure(
        formatted("the reward failed on every one of {}, first in {}; fix the function, or raise "
                  "--reward-timeout if it is slow",
                  counted(failures_, "sample"), first_failure_));
  }
  warn("the reward failed on {} of {} samples, first in {}", failures_, samples_, first_failure_);
}

}  // namespace onefold
