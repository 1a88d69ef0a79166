#pragma once

#include <map>
#include <memory>
#include <optional>

#include "base/error.h"
#include "base/numbers.h"
#include "rewards/math_verifier.h"

namespace onefold {

struct Rewarded {
  std::optional<double> reward;  // the weighted sum; none if a function failed or none applied
  std::string failure;
  std::map<std::string, double> by_name;
  std::optional<std::string> answer;  // that the first built-in reward found
  bool unanswered = false;            // a built-in reward looked for one in vain
  bool timed_out = false;             // in comparing it with the label
};

constexpr const char* kRewardModel = "reward_model";

// A run's rewards, summed by weight.
class Rewards {
 public:
  // With no function, `name` is a built-in reward.
  void add(const std::string& name, double weight, std::unique_ptr<RewardFunction> function);

  // What an environment or an agent has given its episode, with a weight of 1.
  void add_episodes_own(const std::string& name, const std::string& fingerprint);

  // Here it gives 0. Its scores are added once the trainer's ranks have computed them.
  void add_reward_model(const std::string& fingerprint);

  // Needed with any built-in reward.
  void set_math_library(std::unique_ptr<RewardFunction> library) {
    verifier_ = std::make_unique<MathVerifier>(std::move(library));
  }

  std::vector<std::string> names() const;
  // By name, of those that are not built in.
  Json fingerprints() const;
  bool empty() const { return entries_.empty(); }

  // Each sample has at least "response", "label", and the data's whole "row".
  std::vector<Rewarded> score(const Json& samples) const;

 private:
  struct Entry {
    std::string name;
    double weight;
    std::unique_ptr<RewardFunction> function;
  };

  // Also notes in `results` which answers were found.
  std::vector<Verdict> grade_builtin(const std::string& name, const Json& samples,
                                     std::vector<Rewarded>& results) const;

  std::vector<Entry> entries_;
  std::unique_ptr<MathVerifier> verifier_;
};

// The weights are still sound, so a run saves before it stops.
struct RewardFailure : Failure {
  using Failure::Failure;
};

class RewardTally {
 public:
  void add(const Rewarded& result);
  void add(const RewardTally& other);
  void add_failed_episode(const std::string& reason);
  // Of a sample that was added with a reward.
  void add_late_failure(const std::string& reason) {
    if (failures_++ == 0) first_failure_ = reason;
  }

  double unanswered_share() const { return ratio(unanswered_, samples_); }
  int64_t timeouts() const { return timeouts_; }
  // Warns of time-outs and of failed samples. If there are no others it throws RewardFailure, unless that is
  // forgiven.
  void report_failures(bool forgives_all = false) const;
  // The part of that which is about episodes.
  void report_failed_episodes(bool forgives_all = false) const;
  bool all_failed() const { return failures_ + failed_episodes_ == samples_; }
  static auto fields(auto& self) {
    return std::tie(self.samples_, self.unanswered_, self.timeouts_, self.failures_, self.first_failure_,
                    self.failed_episodes_, self.first_failed_episode_);
  }

 private:
  int64_t samples_ = 0;
  int64_t unanswered_ = 0;
  int64_t timeouts_ = 0;
  int64_t failures_ = 0;
  std::string first_failure_;
  int64_t failed_episodes_ = 0;
  std::string first_failed_episode_;
};

}  // namespace onefold
