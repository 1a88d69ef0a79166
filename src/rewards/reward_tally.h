#pragma once

#include "rewards/rewards.h"

namespace onefold {

// The weights are still sound, so a run saves before it stops.
struct RewardFailure : Failure {
  using Failure::Failure;
};

// What went wrong in rewarding some samples.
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
  int64_t failures_of(const std::string& function) const;
  // Warns of time-outs and of failed samples, with the evidence for each new kind. If there are no others it
  // throws RewardFailure, unless that is forgiven.
  void report_failures(bool forgives_all = false) const;
  // The part of that which is about episodes.
  void report_failed_episodes(bool forgives_all = false) const;
  bool all_failed() const { return failures_ + failed_episodes_ == samples_; }
  static auto fields(auto& self) {
    return std::tie(self.samples_, self.unanswered_, self.timeouts_, self.failures_, self.first_failure_,
                    self.failed_episodes_, self.first_failed_episode_, self.by_function_, self.evidence_,
                    self.was_cut_short_);
  }

 private:
  int64_t samples_ = 0;
  int64_t unanswered_ = 0;
  int64_t timeouts_ = 0;
  int64_t failures_ = 0;
  std::string first_failure_;
  int64_t failed_episodes_ = 0;
  std::string first_failed_episode_;
  std::map<std::string, int64_t> by_function_;
  std::map<std::string, std::string> evidence_;  // by kind
  bool was_cut_short_ = false;
};

}  // namespace onefold
