#pragma once

#include "chat/dialogue.h"
#include "host/mailbox.h"
#include "sampling/sampler.h"

namespace onefold {

enum class EpisodeKind : uint8_t { kAnswer, kTools, kEnvironment, kGym, kAgent };

struct EpisodeRules {
  EpisodeKind kind = EpisodeKind::kAnswer;
  int64_t max_turns = 16;
  std::optional<int64_t> max_turn_tokens;
  int64_t max_observation_tokens = 2048;
  bool needs_own_reward = false;  // the job trains, and has no other
  int64_t most_open = std::numeric_limits<int64_t>::max();
};

// What a job's episodes are played with. Single answers need none of it.
struct EpisodeSetup {
  EpisodeRules rules;
  std::unique_ptr<Dialogue> dialogue;
  std::unique_ptr<Mailbox> environment;  // the leader's alone
  std::string model_name;
};

// One attempt at a prompt. It never waits: it leaves what it needs in its outbox, and is called with the
// answer.
class Episode : public Interface {
 public:
  struct Start {
    int64_t id;  // among the job's episodes, and its requests'
    int64_t sample;
    const Draw& draw;
    const RolloutConfig& config;
    const EpisodeSetup& setup;
  };
  struct Outbox {
    std::optional<GroupRequest> request;
    std::vector<Json> messages;        // to the environment
    std::optional<Trajectory> result;  // with which it ends
  };

  static std::unique_ptr<Episode> open(const Start& start);

  virtual void on_turn(Trajectory turn) = 0;
  virtual void on_message(const Json& /*message*/) {}
  // Whether its next move is a call's result, which is usually quick.
  virtual bool awaits_call() const { return false; }
  Outbox take_outbox() { return std::exchange(outbox_, {}); }

 protected:
  explicit Episode(const Start& start) : start_(start) {}

  const Start& start() const { return start_; }
  Outbox& outbox() { return outbox_; }
  GroupRequest& ask(TokenIds context, int64_t new_tokens);

 private:
  Start start_;
  Outbox outbox_;
};

}  // namespace onefold
