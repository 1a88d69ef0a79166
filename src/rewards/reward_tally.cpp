#include "rewards/reward_tally.h"

#include "base/log.h"

namespace onefold {

void RewardTally::add(const Rewarded& result) {
  ++samples_;
  if (result.unanswered) ++unanswered_;
  if (result.timed_out) ++timeouts_;
  if (!result.reward && failures_++ == 0) first_failure_ = result.failure;
  for (const RewardFault& fault : result.faults) {
    constexpr size_t kMostKinds = 8;
    ++by_function_[fault.function];
    was_cut_short_ |= fault.was_cut_short;
    if (!fault.evidence.empty() && evidence_.size() < kMostKinds)
      evidence_.emplace(fault.kind, fault.evidence);
  }
}

int64_t RewardTally::failures_of(const std::string& function) const {
  return by_function_.contains(function) ? by_function_.at(function) : 0;
}

void RewardTally::add(const RewardTally& other) {
  if (failures_ == 0) first_failure_ = other.first_failure_;
  samples_ += other.samples_;
  unanswered_ += other.unanswered_;
  timeouts_ += other.timeouts_;
  failures_ += other.failures_;
  if (failed_episodes_ == 0) first_failed_episode_ = other.first_failed_episode_;
  failed_episodes_ += other.failed_episodes_;
  for (const auto& [function, count] : other.by_function_) by_function_[function] += count;
  evidence_.insert(other.evidence_.begin(), other.evidence_.end());
  was_cut_short_ |= other.was_cut_short_;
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
  for (const auto& [kind, evidence] : evidence_) {
    if (LogSink::is_new(kind)) note("{}", evidence);
  }
  if (all_failed() && !forgives_all) {
    throw RewardFailure(formatted("the reward failed on every one of {}, first in {}; fix the function{}",
                                  counted(failures_, "sample"), first_failure_,
                                  was_cut_short_ ? ", or raise --reward-timeout if it is slow"
                                                 : ", which --debug-rewards can step into"));
  }
  warn("the reward failed on {} of {} samples, first in {}", failures_, samples_, first_failure_);
}

}  // namespace onefold
