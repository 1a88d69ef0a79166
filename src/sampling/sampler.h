#pragma once

#include "base/interface.h"
#include "data/prompts.h"
#include "rewards/reward_tally.h"
#include "rollout/rollout_config.h"

namespace onefold {

// One draw of a prompt.
struct Draw {
  std::shared_ptr<const Prompt> prompt;
  int64_t group;  // rises from draw to draw
  RandomKey key;
};

struct Rollout {
  static auto fields(auto& self) { return std::tie(self.groups, self.tallies); }
  RewardTally tally() const;

  // One per draw, in order.
  std::vector<AnswerGroup> groups;
  std::vector<RewardTally> tallies;
};

// The engines do not have the trainer's weights.
struct PublicationFailure : Failure {
  using Failure::Failure;
};

// Prompts in, decoded and rewarded answers out. Every rank of the trainer makes each call. The leader gets
// the answers, and the others their outlines.
class Sampler : public Interface {
 public:
  // Announces draws that take() will ask for. Where other ranks sample, they begin at once.
  virtual void start(std::span<const Draw> /*draws*/, const RolloutConfig& /*config*/) {}
  // The first `count` of these draws to be ready, in their order. Each draw is given once.
  virtual Rollout take(std::span<const Draw> draws, const RolloutConfig& config, int64_t weight_version,
                       int64_t count) = 0;
  Rollout run(std::span<const Draw> draws, const RolloutConfig& config, int64_t weight_version);

  // Whether other ranks sample, with weights of their own.
  virtual bool is_remote() const { return false; }
  // The trainer's weights are now this version. Returns metrics, or throws a PublicationFailure.
  virtual Json publish(int64_t /*version*/) { return Json::object(); }
  virtual void close() {}
};

// Decodes and rewards one group per draw.
Rollout rewarded(std::vector<AnswerGroup> groups, std::span<const Draw> draws, const Encoder& encoder,
                 const Rewards& rewards);

// The leader calls `compute` and keeps the result. The other ranks get its outline.
Rollout with_outlines(const World& world, const std::function<Rollout()>& compute);

// Every prompt once, with its row as the group id.
std::vector<Draw> draw_each(const std::vector<Prompt>& prompts, RandomKey key);

// Has the leader, which alone prints, report the fallbacks of every rank. Each rank calls it.
void gather_fallbacks(const World& world);

}  // namespace onefold
