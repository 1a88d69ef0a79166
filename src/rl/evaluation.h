#pragma once

#include "parallel/world.h"
#include "rewards/reward_figures.h"
#include "sampling/sampler.h"

namespace onefold {

struct EvaluationOptions {
  // What is left open is as in `training`.
  RolloutConfig config(RolloutConfig training) const;

  std::vector<std::string> prompt_data;
  std::optional<int64_t> answers;
  std::optional<int64_t> max_response_length;
  std::optional<double> temperature;
  std::optional<double> top_p;
  bool skip_before_training = false;
};

// GRPO's held-out prompt sets.
class Evaluation {
 public:
  // Every rank calls it.
  using ReadPrompts = std::function<std::vector<Prompt>(const std::vector<std::string>& specs)>;

  Evaluation(const EvaluationOptions& options, const RolloutConfig& training, const ReadPrompts& read_prompts,
             const Rewards& rewards, int64_t seed, const World& world);

  // --eval-prompt-data, as names and absolute paths.
  const std::vector<std::string>& sources() const { return sources_; }
  bool runs_before_training() const { return runs_before_training_; }
  int64_t longest_prompt() const;
  int64_t largest_image() const;
  std::vector<std::string> metric_names() const;

  // RewardFigures under eval/NAME. Every evaluation draws the same noise, so that a change
  // between two comes from the weights.
  Json run(Sampler& sampler, int64_t weight_version) const;

 private:
  RolloutConfig config_;
  RandomKey key_;
  bool runs_before_training_;
  std::map<std::string, std::vector<Prompt>> sets_;
  std::vector<std::string> sources_;
  std::vector<std::string> rewards_;
};

}  // namespace onefold
