#include "rewards/rewards.h"

#include <algorithm>
#include <cmath>

#include "rewards/builtin_rewards.h"

namespace onefold {
namespace {

RewardFault fault_of(const std::string& name, const std::string& reason, const Verdict& verdict,
                     const Json& sample) {
  constexpr size_t kMostBytes = 1000;
  // The exception's type, or the first words; and the place in the user's code.
  std::string kind = reason.substr(0, std::min(reason.find(':'), size_t{11}));
  if (const size_t place = verdict.traceback.rfind("  File "); place != kNowhere)
    kind = reason.substr(0, reason.find(':')) +
           verdict.traceback.substr(place, verdict.traceback.find('\n', place) - place);
  const Json& index = member(sample, "prompt_index");
  const int64_t row = index.is_number_integer() ? index.get<int64_t>() + 1 : 0;
  std::string evidence =
      formatted("the reward {} failed on row {}: {}\n{}", name, row, reason, verdict.traceback);
  for (const char* key : {"prompt", "response", "label", "row"})
    evidence += formatted("  {:<9}{}\n", key, abridged(to_text(member(sample, key)), kMostBytes));
  evidence.pop_back();
  // A sample that was passed over tells nothing.
  return {name, name + " " + kind, reason.starts_with("it was not called") ? "" : evidence,
          verdict.was_cut_short};
}

void add_verdict(Rewarded& result, const std::string& name, double weight, const Verdict& verdict,
                 const Json& sample) {
  if (verdict.reward && std::isfinite(*verdict.reward)) {
    result.by_name[name] = *verdict.reward;
    result.reward = result.reward.value_or(0) + (weight * *verdict.reward);
    for (const auto& [key, value] : verdict.extras) result.extras[formatted("{}/{}", name, key)] = value;
  } else if (verdict.reward || !verdict.failure.empty()) {
    const std::string reason =
        verdict.reward ? formatted("it returned {}", *verdict.reward) : verdict.failure;
    result.failure = name + ": " + reason;
    result.faults.push_back(fault_of(name, reason, verdict, sample));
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
    for (size_t i = 0; i < samples.size(); ++i)
      add_verdict(results[i], name, weight, verdicts.at(i), samples[i]);
  }
  for (Rewarded& result : results) {
    if (!result.reward && result.failure.empty()) result.failure = "every function returned None";
    if (!result.failure.empty()) result.reward.reset();
  }
  return results;
}

Rewarded Rewards::score_label(const Json& sample) const {
  const Json& given =
      sample["label"].is_array() && !sample["label"].empty() ? sample["label"][0] : sample["label"];
  const std::string label = given.is_null() ? "This is an answer." : to_plain_text(given);
  std::vector<Rewarded> results(1);
  Json samples = Json::array({sample});
  for (const auto& [name, weight, function] : entries_) {
    samples[0]["response"] = function ? label : right_response(name, label);
    Verdict verdict = (function ? function->score(samples) : grade_builtin(name, samples, results)).at(0);
    // It may need a group, whose answers differ.
    if (function && !verdict.traceback.empty()) {
      Json group{samples[0], samples[0]};
      group[1]["response"] = "This is another answer.";
      verdict = function->score(group).at(0);
    }
    add_verdict(results[0], name, weight, verdict, samples[0]);
  }
  return results[0];
}

}  // namespace onefold
