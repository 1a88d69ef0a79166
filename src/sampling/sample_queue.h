#pragma once

#include <thread>

#include "base/monitor.h"
#include "parallel/channel.h"
#include "parallel/roles.h"
#include "sampling/engine_messages.h"
#include "sampling/sampler.h"

namespace onefold {

// On the trainer's leader: deals draws out to the engines as they have room, and has each group rewarded as
// it comes back, all on threads of its own while the leader trains. It holds only what it was given and has
// not yet been asked for.
class SampleQueue : NonCopyable {
 public:
  struct Limits {
    int64_t answers_per_engine;  // an engine with fewer to sample is given another group
    int64_t groups_in_reward;    // at once, so that a slow one holds up no other
  };

  SampleQueue(const World& job, const Roles& roles, const Limits& limits, const Encoder& encoder,
              const Rewards& rewards);
  ~SampleQueue();

  // Passes over the draws that it has already. An evaluation goes first. Groups are divided if the engines'
  // replicas outnumber them.
  void add(std::span<const Draw> draws, const RolloutConfig& config);
  // Waits for any `count` of the draws, and gives them in their order. Gives nothing if a stop is requested.
  Rollout take(std::span<const Draw> draws, const RolloutConfig& config, int64_t count);

  void order_all(const Order& order);
  // The engines' mean, since the last call.
  double take_busy_seconds();
  // Ends the engines, whatever they are doing.
  void close();

 private:
  struct State;

  void reward_groups(const Encoder& encoder, const Rewards& rewards) const;
  void stop_rewarding();

  int64_t replicas_;  // of all engines
  std::shared_ptr<Monitor<State>> state_;
  std::vector<std::unique_ptr<Channel>> reports_;
  std::vector<std::thread> rewarders_;
};

}  // namespace onefold
