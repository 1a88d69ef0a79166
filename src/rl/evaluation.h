#pragma once

#include "parallel/world.h"
#include "rewards/reward_figures.h"
#include "sampling/sampler.h"

namespace onefold {

struct EvaluationOptions {
  // What is left open is as in `training`.
  RolloutConfig config(RolloutConfig training) const;
  // --eval-prompt-data, as names and absolute paths in turn.
  std::vector<std::string> sources() const;

  std::vector<std::string> prompt_data;
  std::optional<int64_t> answers;
  std::optional<int64_t> max_response_length;
  std::optional<double> temperature;
  std::optional<double> top_p;
  double split_ratio = 0;
};

// GRPO's held-out prompt sets.
class Evaluation {
 public:
  // Every rank calls it.
  using ReadPrompts = std::function<std::vector<Prompt>(const std::vector<std::string>& specs)>;
  using Keep = std::function<void(const std::string& set, const AnswerGroup&, const Prompt&)>;

  // `held_out` are those of --split-dataset-ratio.
  Evaluation(const EvaluationOptions& options, const RolloutConfig& training, const ReadPrompts& read_prompts,
             std::vector<Prompt> held_out, const Rewards& rewards, int64_t seed, const World& world);

  // As the leader has found them.
  const std::vector<std::string>& sources() const { return sources_; }
  int64_t longest_prompt() const;
  int64_t largest_image() const;
  std::vector<std::string> metric_names() const;

  // RewardFigures under eval/NAME. Every evaluation draws the same noise, so that a change
  // between two comes from the weights.
  Json run(Sampler& sampler, int64_t weight_version, const Keep& keep) const;

 private:
  RolloutConfig config_;
  RandomKey key_;
  std::map<std::string, std::vector<Prompt>> sets_;
  std::vector<std::string> sources_;
  std::vector<std::string> rewards_;
};

}  // namespace onefold
