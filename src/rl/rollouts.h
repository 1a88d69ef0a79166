#pragma once

#include "data/prompts.h"
#include "rl/groups.h"
#include "rl/rewards.h"
#include "rollout/engine.h"

namespace onefold {

// How prompts are answered, in training or in evaluation.
struct RolloutConfig {
  SamplingConfig sampling;
  int64_t answers = 1;  // a prompt
  int64_t max_new_tokens = 0;
};

// One draw of a prompt.
struct Draw {
  const Prompt* prompt;
  int64_t group;  // rises from draw to draw
  RandomKey key;
};

struct Rollout {
  static auto fields(auto& self) { return std::tie(self.groups, self.tally); }

  std::vector<AnswerGroup> groups;  // one a draw, in order
  RewardTally tally;
};

// Prompts in, decoded and rewarded answers out. Every rank makes each call, and gets all the answers.
class RolloutWorker {
 public:
  using Progress = std::function<void(int64_t finished_answers, int64_t all_answers)>;

  // The ranks sample as `mesh` lays them out. `limits.blocks` is the most that a rank's KV pool may take.
  // Only the leader's `rewards` are asked.
  RolloutWorker(const Decoder& model, Mesh mesh, const Encoder& encoder, const Rewards& rewards,
                const SchedulerLimits& limits, Progress progress)
      : model_(model),
        mesh_(std::move(mesh)),
        encoder_(encoder),
        rewards_(rewards),
        limits_(limits),
        progress_(std::move(progress)) {}

  // The KV pool, and a copy of the weights if the model has another layout, exist only during the call.
  Rollout run(std::span<const Draw> draws, const RolloutConfig& config, int64_t weight_version) const;
  const World& world() const { return mesh_.world(); }

 private:
  std::unique_ptr<Decoder> resharded_model() const;
  // This replica's share of the draws.
  std::vector<Trajectory> sample(std::span<const Draw> draws, const RolloutConfig& config,
                                 int64_t weight_version) const;
  void reward(std::span<const Draw> draws, Rollout& rollout) const;

  const Decoder& model_;
  Mesh mesh_;
  const Encoder& encoder_;
  const Rewards& rewards_;
  SchedulerLimits limits_;
  Progress progress_;
};

// Every prompt once, with its row as the group id.
std::vector<Draw> draw_each(const std::vector<Prompt>& prompts, RandomKey key);

// `limits`, cut down to what these groups need for no sequence to wait.
SchedulerLimits limits_for(int64_t longest_prompt, int64_t groups, const RolloutConfig& config,
                           SchedulerLimits limits);

// The line that `generate` and a run's rollouts/ folder hold for a sample.
Json sample_line(const Trajectory& trajectory, const Prompt& prompt);
// With the data's whole "row", as rewards see it.
Json sample_line_with_row(const Trajectory& trajectory, const Prompt& prompt);

double mean_reward(const std::vector<AnswerGroup>& groups);

// 1, 2, 4, ... and the group size.
std::vector<int64_t> reported_ks(int64_t group_size);
// The mean "reward", and "pass@k" for each of those.
Json evaluation_of(const std::vector<AnswerGroup>& groups);

}  // namespace onefold
