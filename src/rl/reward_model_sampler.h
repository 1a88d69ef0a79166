#pragma once

#include "sampling/sampler.h"
#include "train/reference.h"
#include "train/shares.h"

namespace onefold {

struct RewardModel {
  Reference model;
  Encoder encoder;  // its own
  std::optional<TokenId> padding;
  double weight;
  MicroBatchLimit limit;
};

// Adds a reward model's score to the rewards of another sampler's answers. The trainer's ranks compute it.
class RewardModelSampler final : public Sampler {
 public:
  RewardModelSampler(Sampler& inner, RewardModel judge) : inner_(inner), judge_(std::move(judge)) {}

  void start(std::span<const Draw> draws, const RolloutConfig& config) override {
    inner_.start(draws, config);
  }
  Rollout take(std::span<const Draw> draws, const RolloutConfig& config, int64_t weight_version,
               int64_t count) override;
  bool is_remote() const override { return inner_.is_remote(); }
  Json publish(int64_t version) override { return inner_.publish(version); }
  void close() override { inner_.close(); }

 private:
  // Of the answers that keep their reward, in order. One that the model cannot read loses it.
  std::vector<Example> transcripts_of(Rollout& rollout, std::span<const Draw> draws) const;
  void add_scores(Rollout& rollout, const std::vector<float>& scores) const;

  Sampler& inner_;
  RewardModel judge_;
};

}  // namespace onefold
