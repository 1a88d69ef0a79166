#pragma once

#include "model/reshard.h"
#include "sampling/episode.h"

namespace onefold {

// Samples on the ranks that hold the model. It must be asked for all the draws at once.
class ColocatedSampler final : public Sampler {
 public:
  using Progress = std::function<void(int64_t finished_answers, int64_t all_answers)>;

  // The ranks sample as `mesh` lays them out. `limits.blocks` is the most that a rank's KV pool may take.
  // Only the leader's `rewards` are asked.
  ColocatedSampler(const Decoder& model, Mesh mesh, const Encoder& encoder, const Rewards& rewards,
                   const EpisodeSetup& episodes, const SchedulerLimits& limits, Progress progress)
      : model_(model),
        mesh_(std::move(mesh)),
        encoder_(encoder),
        rewards_(rewards),
        episodes_(episodes),
        limits_(limits),
        progress_(std::move(progress)) {}

  // The KV pool, and a copy of the weights if the model has other shards, exist only during the call.
  Rollout take(std::span<const Draw> draws, const RolloutConfig& config, int64_t weight_version,
               int64_t count) override;

 private:
  const World& world() const { return mesh_.world(); }
  std::unique_ptr<Decoder> resharded_model();
  // The leader gets a group for each draw, unless a stop is requested.
  std::vector<AnswerGroup> sample(std::span<const Draw> draws, const RolloutConfig& config,
                                  int64_t weight_version);

  const Decoder& model_;
  Mesh mesh_;
  const Encoder& encoder_;
  const Rewards& rewards_;
  const EpisodeSetup& episodes_;
  SchedulerLimits limits_;
  Progress progress_;
  int64_t episodes_played_ = 0;           // no id is used twice, so a late message finds no episode
  std::optional<Resharding> resharding_;  // once it has been needed
};

}  // namespace onefold
