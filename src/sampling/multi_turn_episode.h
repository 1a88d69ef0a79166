#pragma once

#include "sampling/episode.h"
#include "sampling/transcript.h"

namespace onefold {

// What all episodes of several turns share: their transcript, their limits and their result.
class MultiTurnEpisode : public Episode {
 protected:
  using Place = Transcript::Place;
  using Limit = EpisodeFacts::Limit;

  explicit MultiTurnEpisode(const Start& start) : Episode(start) {}

  const Dialogue& dialogue() const { return *start().setup.dialogue; }
  const EpisodeRules& rules() const { return start().setup.rules; }
  const Transcript& transcript() const { return transcript_; }
  EpisodeFacts& facts() { return facts_; }

  void tell(const char* action, Json message = Json::object());
  // Asks for a turn after the tokens up to `from`, and `more`. Null if a limit leaves no room for one.
  GroupRequest* ask_for_turn(const std::optional<Place>& from, const TokenIds& more);
  std::span<const TokenId> without_end(const Trajectory& turn) const;
  // The turn that was asked for last. `messages` end with it.
  Place record(const Trajectory& turn, const Json& messages);
  // `outcome` has the environment's "reward" and its state as "environment", or a "failure".
  void end(const Json& outcome);

 private:
  // Of a branch.
  struct Story {
    Json messages;
    int64_t prompt_messages = 0;
    std::string last_turn;
  };

  int64_t longest_opening() const {
    return start().config.longest_opening(std::ssize(start().draw.prompt->tokens));
  }
  Json record_of(const Trajectory& branch, const Story& story) const;

  Transcript transcript_;
  std::vector<Story> stories_;
  // Of the turn that was asked for last.
  std::optional<Place> asked_from_;
  int64_t asked_observation_ = 0;
  int64_t allowed_tokens_ = 0;

  int64_t last_branch_ = 0;
  int64_t refused_opening_ = 0;  // its length
  EpisodeFacts facts_{.number = (start().draw.group * start().config.answers) + start().sample};
};

}  // namespace onefold
