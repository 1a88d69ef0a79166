#pragma once

#include "data/order.h"
#include "sampling/sampler.h"

namespace onefold {

struct CollectorConfig {
  RolloutConfig rollout;
  int64_t groups = 0;  // per round
  int64_t seed = 0;
  bool shuffle = true;
  // With dynamic sampling, how many batches of prompts may be drawn to fill a round; else 0.
  int64_t dynamic_tries = 0;
  double overlong_penalty = 0;
  int64_t overlong_buffer = 0;
  // A round is passed on in so many chunks: in the order of its draws, or else as its groups are ready.
  int64_t chunks = 1;
  bool in_order = true;
  // How many later rounds may be sampled meanwhile, and the last round that there is.
  int64_t rounds_ahead = 0;
  int64_t last_round = 0;
  std::vector<std::string> rewards;  // their names
};

// Draws prompts, and gathers a round's rewarded groups. Its caller keeps the position in the data, so an
// interrupted round costs no prompt.
class Collector {
 public:
  Collector(Sampler& sampler, const Records<Prompt>& prompts, const CollectorConfig& config)
      : sampler_(sampler),
        prompts_(prompts),
        config_(config),
        order_(std::ssize(prompts), config.shuffle, config.seed) {}

  // Version `round` - 1 is served, so this round and those that may run ahead of it can start. Every round
  // takes at least one batch of draws, so none of them is trained later than that allows.
  void start(int64_t round, int64_t first_draw);
  bool is_done() const { return round_.chunks_taken == std::min(config_.chunks, config_.groups); }
  // With the last chunk it throws a RewardFailure, if no sample of the round has a reward.
  std::vector<AnswerGroup> next_chunk();

  // Once it is done.
  int64_t next_draw() const { return round_.next_draw; }
  Json metrics_of(const std::vector<AnswerGroup>& groups) const;
  // A group's id is its position in the data order.
  Prompt prompt_of(int64_t group) { return prompts_[order_.at(group)]; }

 private:
  struct Progress {
    int64_t number = 0;
    int64_t first_draw = 0;
    int64_t next_draw = 0;
    int64_t chunks_taken = 0;
    RewardTally tally;
    Mean unfiltered_reward;
  };

  std::vector<Draw> draws_of(int64_t round, int64_t first_draw, int64_t count);
  std::vector<AnswerGroup> with_penalties(Rollout rollout);
  std::vector<AnswerGroup> take_chunk();
  std::vector<AnswerGroup> take_unequal_groups();
  bool forgives_failure() const;

  Sampler& sampler_;
  const Records<Prompt>& prompts_;
  CollectorConfig config_;
  DataOrder order_;
  Progress round_;
  bool has_last_round_failed_ = false;
};

}  // namespace onefold
