#pragma once

#include "sampling/publisher.h"
#include "sampling/sample_queue.h"

namespace onefold {

// The trainer's side of the engines on other ranks, which sample while it trains.
class RemoteSampler final : public Sampler {
 public:
  // `queue` is the leader's alone.
  RemoteSampler(World trainers, Publisher& publisher, std::unique_ptr<SampleQueue> queue)
      : trainers_(std::move(trainers)), publisher_(publisher), queue_(std::move(queue)) {}

  void start(std::span<const Draw> draws, const RolloutConfig& config) override;
  Rollout take(std::span<const Draw> draws, const RolloutConfig& config, int64_t weight_version,
               int64_t count) override;
  bool is_remote() const override { return true; }
  Json publish(int64_t version) override;
  void close() override;

 private:
  World trainers_;
  Publisher& publisher_;
  std::unique_ptr<SampleQueue> queue_;
  int64_t publications_ = 0;
};

}  // namespace onefold
