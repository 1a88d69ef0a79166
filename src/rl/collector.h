#pragma once

#include "data/order.h"
#include "rl/rollouts.h"

namespace onefold {

struct CollectorConfig {
  RolloutConfig rollout;
  int64_t groups = 0;  // a round
  int64_t seed = 0;
  bool shuffle = true;
  // With dynamic sampling, how many batches of prompts may be drawn to fill a round; else 0.
  int64_t dynamic_tries = 0;
  bool divide_by_deviation = true;
  double overlong_penalty = 0;
  int64_t overlong_buffer = 0;
};

struct Collected {
  std::vector<AnswerGroup> groups;  // with advantages
  int64_t next_draw = 0;
  Json metrics;
};

// Gathers one round's groups. It keeps no position of its own, so an interrupted round costs no prompt.
class Collector {
 public:
  Collector(const RolloutWorker& worker, const std::vector<Prompt>& prompts, const CollectorConfig& config)
      : worker_(worker),
        prompts_(prompts),
        config_(config),
        order_(std::ssize(prompts), config.shuffle, config.seed) {}

  // Round n samples from version n - 1, starting at this position of the data order.
  Collected collect(int64_t round, int64_t first_draw);

  // A group's id is its position in the data order.
  const Prompt& prompt_of(int64_t group) { return prompts_[order_.at(group)]; }

 private:
  Rollout sample_batch(int64_t round, int64_t first_draw);

  const RolloutWorker& worker_;
  const std::vector<Prompt>& prompts_;
  CollectorConfig config_;
  DataOrder order_;
};

}  // namespace onefold
