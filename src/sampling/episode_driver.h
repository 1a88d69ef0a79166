#pragma once

#include <list>

#include "base/stopwatch.h"
#include "sampling/engine_messages.h"
#include "sampling/episode.h"

namespace onefold {

// Plays the episodes of a job's draws, on the leader and for either sampler. It turns draws and finished
// turns into orders for the engines, and gives back whole groups. Each episode advances on its own, and stays
// with one replica, which has its past in the prefix cache. One thread uses it.
class EpisodeDriver : NonCopyable {
 public:
  struct Played {
    int64_t ticket;
    AnswerGroup group;
  };

  // A replica with `room` episodes is given no more, not counting those that a slow call keeps away. Without
  // that limit, what is added is divided evenly at once, so that timing does not decide which answers share a
  // batch.
  EpisodeDriver(const EpisodeSetup& setup, int64_t replicas, std::optional<int64_t> room,
                int64_t first_id = 0)
      : setup_(setup), room_(room), replicas_(replicas), next_id_(first_id) {}

  // An evaluation goes first.
  void add(std::span<const Draw> draws, const RolloutConfig& config);
  void receive(Trajectory turn);
  // Takes what the environment has to say, waiting this long at most for anything.
  void listen(double seconds);
  // Waits for the calls that are under way, for as long as calls prove quick. Batches then do not depend on
  // timing, and so neither does rounding.
  void await_quick_calls();

  Orders take_orders();
  std::vector<Played> take_groups() { return std::exchange(played_, {}); }
  bool is_idle() const { return groups_.empty(); }
  bool awaits_environment() const;
  int64_t ended_episodes() const { return ended_; }

 private:
  struct Group {
    Draw draw;
    RolloutConfig config;
    AnswerGroup ended;
  };
  // Episodes of a group that are to be opened on one replica.
  struct Part {
    int64_t ticket;
    int64_t next_sample;
    int64_t end_sample;
    std::optional<int64_t> replica;
  };
  struct Open {
    std::unique_ptr<Episode> episode;
    int64_t ticket;
    int64_t replica;
    std::optional<Stopwatch> away = Stopwatch();  // from the engine
  };

  // With calls, since the last draws were added.
  struct Patience {
    Stopwatch watch;
    double seconds_awaited = 0;
    bool is_lost = false;
  };

  void open_episodes();
  Shape active_loads() const;
  void empty_outbox(int64_t id);
  void send_messages();
  bool awaits_call() const;
  // False if none came in time.
  bool take_messages(double seconds);

  const EpisodeSetup& setup_;
  std::optional<int64_t> room_;
  int64_t replicas_;
  std::map<int64_t, Group> groups_;
  std::list<Part> unopened_;
  std::map<int64_t, Open> open_;     // by id
  std::map<int64_t, Order> orders_;  // by id, so that their order is not that in which calls have ended
  Json messages_ = Json::array();
  std::vector<Played> played_;
  int64_t next_id_;
  int64_t ended_ = 0;
  Patience patience_;
};

// Names a draw among those that a sampler holds. An evaluation numbers its groups from 0 too.
inline int64_t ticket_of(const Draw& draw, const RolloutConfig& config) {
  return config.is_evaluation ? -1 - draw.group : draw.group;
}

}  // namespace onefold
