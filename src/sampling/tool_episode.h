#pragma once

#include "sampling/multi_turn_episode.h"

namespace onefold {

// An episode that we lead: after each turn its calls are run, or a gym environment takes a step.
class ToolEpisode final : public MultiTurnEpisode {
 public:
  explicit ToolEpisode(const Start& start);

  void on_turn(Trajectory turn) override;
  void on_message(const Json& message) override;
  bool awaits_call() const override { return awaited_ != Awaited::kTurn; }

 private:
  enum class Awaited : uint8_t { kReset, kTurn, kResults, kStep, kClose };

  void call(const char* action, Awaited awaited, Json message = Json::object());
  void begin(const Json& reset);
  void go_on(const TokenIds& tokens);
  void observe(Json observations);
  void close();

  Json messages_;
  Json variables_;
  std::optional<Place> place_;
  Awaited awaited_ = Awaited::kTurn;
  std::string failure_;  // of ours, after which the environment is still closed
};

}  // namespace onefold
