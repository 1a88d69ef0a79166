#pragma once

#include <thread>

#include "base/monitor.h"
#include "parallel/channel.h"
#include "parallel/roles.h"
#include "sampling/episode_driver.h"

namespace onefold {

// On the trainer's leader: plays the draws' episodes on the engines as they have room, and has each group
// rewarded as it comes back, all on threads of its own while the leader trains. It holds only what it was
// given and has not yet been asked for.
class SampleQueue : NonCopyable {
 public:
  struct Limits {
    std::optional<int64_t> room;  // of a replica, as for an EpisodeDriver
    int64_t groups_in_reward;     // at once, so that a slow one holds up no other
    // An engine that has reported a turn waits for what quick calls lead to, so that no batch depends on
    // timing.
    bool in_lockstep = false;
  };

  SampleQueue(const World& job, const Roles& roles, const Limits& limits, const Encoder& encoder,
              const Rewards& rewards, const EpisodeSetup& episodes);
  ~SampleQueue();

  // Passes over the draws that it has already. An evaluation goes first.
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
  void drive(EpisodeDriver& driver, bool in_lockstep) const;
  void start_thread(std::function<void()> work);
  void stop_threads();

  int64_t replicas_per_engine_;
  std::shared_ptr<Monitor<State>> state_;
  std::vector<std::unique_ptr<Channel>> reports_;
  std::vector<std::thread> threads_;
};

}  // namespace onefold
