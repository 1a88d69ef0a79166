#pragma once

#include <map>
#include <memory>
#include <optional>

#include "base/error.h"
#include "base/numbers.h"
#include "rewards/math_verifier.h"

namespace onefold {

// Of one function, on one sample.
struct RewardFault {
  std::string function;
  std::string kind;      // the same for every failure of one cause
  std::string evidence;  // the reason, the traceback and the sample
  bool was_cut_short = false;
};

struct Rewarded {
  std::optional<double> reward;  // the weighted sum; none if a function failed or none applied
  std::string failure;
  std::map<std::string, double> by_name;
  std::optional<std::string> answer;     // that the first built-in reward found
  bool unanswered = false;               // a built-in reward looked for one in vain
  bool timed_out = false;                // in comparing it with the label
  std::map<std::string, double> extras;  // by FUNCTION/KEY
  std::vector<RewardFault> faults;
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
  // Calls each reward once, with the sample's label for its response.
  Rewarded score_label(const Json& sample) const;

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

}  // namespace onefold
