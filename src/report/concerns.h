#pragma once

#include <deque>
#include <map>

#include "base/json.h"
#include "base/numbers.h"

namespace onefold {

struct Concern {
  std::string name;
  std::string text;  // what was seen and, after a semicolon, what to do
  int64_t first_step = 0;
  int64_t last_step = 0;
  bool is_present = true;
};

// Watches a run's metrics for what needs attention. The terminal and the report both show what it finds.
class Concerns {
 public:
  // `options` are the run's, as config.yaml has them.
  explicit Concerns(const Json& options)
      : ignores_ends_(member(options, "ignore_eos") == true),
        has_reward_model_(!member_or<std::string>(options, "reward_model", "").empty()) {}

  // Takes each step in turn, and returns what arises for the first time. Most concerns need three rounds
  // or five steps, unless the run has no more.
  std::vector<Concern> add(const Json& metrics, bool is_last);
  const std::vector<Concern>& all() const { return all_; }

 private:
  struct RoundFigures {
    Json metrics;  // of its last step so far
    double seconds = 0;
    double waiting_seconds = 0;
    double sampling_seconds = 0;
  };

  // Of its means over a round.
  struct RewardHistory {
    double latest;
    double lowest;
    int64_t last_varied = 0;  // the round, if any
  };

  struct Evaluated {
    double score;
    int64_t step;
    double reward;  // in training, at that time
  };

  void add_to_rounds(const Json& metrics);
  double mean_of(const std::string& name) const;
  void judge_answers();
  void judge_each_reward();
  void judge_gradients(const Json& metrics, bool is_last);
  void judge_evaluation(const Json& metrics);
  void judge_episodes();
  void judge_policy();
  void judge_judges(const Json& metrics);
  void judge_pairs(const Json& metrics, bool is_last);
  void judge_balance();
  void judge_health(const Json& metrics, bool is_last);
  void judge_validation(const Json& metrics);
  // Notes whether the concern holds at this step.
  void set(const std::string& name, bool holds, const std::function<std::string()>& describe);

  bool ignores_ends_;
  bool has_reward_model_;
  int64_t step_ = 0;
  std::deque<RoundFigures> rounds_;                 // the last few
  Json first_;                                      // the first step's metrics
  std::deque<Json> steps_;                          // the last few, of a run on pairs
  std::map<std::string, RewardHistory> histories_;  // by reward or extra key
  std::map<std::string, std::pair<Evaluated, Evaluated>> firsts_and_bests_;  // by metric of an evaluation
  std::deque<bool> lacked_gradient_;                                         // of the last few steps
  Mean reward_jitter_;  // how far the reward moves from one round to the next
  double highest_entropy_ = 0;
  std::optional<std::pair<double, int64_t>> lowest_validation_loss_;  // and its step
  std::vector<Concern> all_;
};

// The seconds of a step in which the trainer waited for samples.
double waiting_seconds(const Json& metrics);
// 0 where it is absent or not finite.
double number_of(const Json& metrics, const std::string& name);

}  // namespace onefold
