#include "sampling/transcript.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {

Transcript::Place Transcript::add(const std::optional<Place>& from, const Trajectory& turn) {
  if (from && (from->length > turn.prompt_length ||
               !std::ranges::equal(tokens_to(*from), turn.prompt().first(from->length))))
    fail("a turn was not sampled after its episode's tokens");
  const bool extends = from && is_last(*from);
  if (!extends) branches_.push_back({.prompt_length = from ? prompt_length(*from) : turn.prompt_length});
  const int64_t number = extends ? from->branch : std::ssize(branches_) - 1;
  Trajectory& branch = branches_[number];

  const auto append = [](auto& list, const auto& more, size_t first = 0) {
    list.insert(list.end(), more.begin() + static_cast<int64_t>(first), more.end());
  };
  append(branch.tokens, turn.tokens, branch.tokens.size());
  append(branch.loss_mask, turn.loss_mask, branch.loss_mask.size());
  // Where earlier turns were computed again, they keep the routes under which they were sampled.
  append(branch.routes, turn.routes, branch.routes.size());
  append(branch.logprobs, turn.logprobs);
  append(branch.cutoffs, turn.cutoffs);
  append(branch.versions, turn.versions);
  return {number, std::ssize(branch.tokens)};
}

}  // namespace onefold
