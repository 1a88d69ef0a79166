#pragma once

#include <optional>

#include "parallel/layout.h"
#include "train/sample.h"

namespace onefold {

// How much goes into one forward pass. A sample longer than `tokens` gets a pass of its own.
struct MicroBatchLimit {
  int64_t tokens = 0;
  std::optional<int64_t> samples;
};

// The consecutive samples of one forward pass. There may be none.
struct Share {
  Samples samples;
  // Their numbers within the step.
  int64_t first_sample = 0;
  int64_t first_target = 0;
};

// One data-parallel replica's passes over `all`. The replicas get about equal numbers of tokens, and exactly
// equal numbers of passes, since they meet in collectives.
std::vector<Share> shares_of(const Share& all, const MicroBatchLimit& limit, Position replica);

}  // namespace onefold
