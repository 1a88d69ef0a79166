#pragma once

#include "rollout/trajectory.h"

namespace onefold {

// The tokens of an episode. A turn is sampled after tokens that are here, and then its own are appended, so
// what is trained is what was sampled. Going on from an earlier point opens a branch, in which the turns
// before that point are not trained again.
class Transcript {
 public:
  // The end of a turn.
  struct Place {
    int64_t branch = 0;
    int64_t length = 0;
  };

  std::span<const TokenId> tokens_to(const Place& place) const {
    return std::span(branches_[place.branch].tokens).first(place.length);
  }
  bool is_last(const Place& place) const {
    return place.length == std::ssize(branches_[place.branch].tokens);
  }
  int64_t prompt_length(const Place& place) const { return branches_[place.branch].prompt_length; }

  // `turn` is the engine's answer to a prompt that begins with the tokens up to `from`, if there is one.
  Place add(const std::optional<Place>& from, const Trajectory& turn);

  std::vector<Trajectory>& branches() { return branches_; }

 private:
  std::vector<Trajectory> branches_;
};

}  // namespace onefold
