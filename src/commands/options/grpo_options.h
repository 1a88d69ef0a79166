#pragma once

#include "commands/options/algorithm_options.h"
#include "commands/options/async_options.h"
#include "commands/options/rollout_options.h"
#include "commands/options/training_options.h"
#include "rl/rl_loop.h"

namespace onefold {

// The models of a job that samples.
struct RlSources {
  void for_each_frozen(const auto& visit) {
    if (teacher) visit(*teacher);
    if (reward_model) visit(*reward_model);
  }
  // Refuses a frozen model that cannot read the policy's images, at the policy's sizes.
  void check_all_see();
  // With each model's spec as it is now.
  JobRequest with_images(const JobRequest& request, int64_t largest_image) const;

  ModelSource policy;
  std::optional<ModelSource> teacher;
  std::optional<ModelSource> reward_model;
};

struct GrpoOptions {
  void declare(Parser& parser);
  // Other stacks give the batch per rank, so it is known only once the ranks are counted.
  void take_foreign_batch(const CommandLine& line, const Ranks& ranks);
  // Refuses options that contradict each other.
  void check() const;
  // Refuses a job that has nothing to learn from.
  void check_has_a_signal() const;
  // The part of that which an environment's own reward may change.
  void check_group_size(bool has_rewards) const;
  RlSources open_models(Files& files, bool with_weights) const;
  JobRequest request(const CommandLine& line, const RlSources& sources, const Ranks& ranks) const;
  // As TrainingOptions::chosen.
  Json chosen(const JobRequest& request, const ModelSource& source) const;
  // For prompts of up to these lengths.
  DataFacts facts(const ModelSpec& spec, int64_t longest_prompt, int64_t longest_held_out) const;
  RlConfig loop_config(const ModelSpec& spec, const std::set<TokenId>& stop_tokens, int64_t prompts,
                       const Layout& trainer) const;

  // Whether training starts before the round is whole. The others need to know all its samples first.
  bool streams(const ModelSpec& spec) const {
    return async.enabled && !dynamic_sampling && training.optimizer.balancing_for(spec) == 0 &&
           !algorithm().needs_whole_round();
  }
  Algorithm algorithm() const { return loss.algorithm(rollout.temperature, rollout.max_response_length); }
  int64_t chunks(const ModelSpec& spec) const { return streams(spec) ? async.chunks.value_or(4) : 1; }
  int64_t rounds_ahead() const { return async.enabled ? async.max_staleness : 0; }
  int64_t samples_per_round() const { return rollout.batch_size * rollout.answers; }
  int64_t samples_per_step() const { return batch_size.value_or(samples_per_round()); }
  int64_t steps_per_round() const { return epochs_per_round * samples_per_round() / samples_per_step(); }
  int64_t rounds_for(int64_t prompts) const;
  int64_t steps_for(int64_t prompts) const { return steps.value_or(rounds_for(prompts) * steps_per_round()); }

  TrainingOptions training{.lora = {.dropout = 0},
                           .optimizer = {.full_lr = 1e-6, .decay = "constant", .adamw = {.beta2 = 0.98}},
                           .output = {.folder = "runs/grpo"},
                           .device = {.samples = true}};
  RolloutOptions rollout{.batch_size = 32, .answers = 8, .episodes = {.rules = {.needs_own_reward = true}}};
  AsyncOptions async;
  RewardOptions reward;
  EvaluationOptions evaluation;
  AlgorithmOptions loss;
  std::optional<bool> offloads_frozen;
  std::optional<int64_t> rounds;
  std::optional<int64_t> steps;
  std::optional<double> epochs;
  int64_t epochs_per_round = 1;
  std::optional<int64_t> batch_size;
  bool shuffle = true;
  bool save_rollouts = false;
  bool dynamic_sampling = false;
  int64_t dynamic_tries = 8;
  double overlong_penalty = 0;
  std::optional<int64_t> overlong_buffer;
  bool mask_truncated = false;
  bool replays_routes = false;
};

struct DistillOptions : GrpoOptions {
  DistillOptions() {
    loss.distills = true;
    training.output.folder = "runs/distill";
    rollout.episodes.rules.needs_own_reward = false;
  }
};

}  // namespace onefold
