#pragma once

#include <deque>

#include "chat/api_reply.h"
#include "sampling/multi_turn_episode.h"

namespace onefold {

// An episode that an agent leads, through OpenAI's API. A request goes on from the turn whose messages it
// repeats the most of, with that turn's own tokens. Its requests are answered one at a time.
class AgentEpisode final : public MultiTurnEpisode {
 public:
  explicit AgentEpisode(const Start& start);

  void on_turn(Trajectory turn) override;
  void on_message(const Json& message) override;

 private:
  // A turn, with all that led to it.
  struct Node {
    std::vector<std::string>
        history;  // the template's variables, and then each message, as they are compared
    Place place;
  };

  void accept_next();
  void accept(int64_t number, const std::string& body);
  const Node* longest_match(const std::vector<std::string>& history) const;

  std::vector<Node> nodes_;
  std::deque<Json> requests_;  // the first is being answered, if there is a reply
  std::optional<ApiReply> reply_;
  bool is_abandoned_ = false;  // by the client, so that the turn is no part of the episode
  bool was_refused_ = false;   // a turn, for a limit
};

}  // namespace onefold
