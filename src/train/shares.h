#pragma once

#include <optional>

#include "parallel/layout.h"
#include "train/sample.h"

namespace onefold {

// How much goes into one forward pass. A sample longer than `tokens` gets a pass of its own. A pair counts as
// one.
struct MicroBatchLimit {
  int64_t tokens = 0;
  std::optional<int64_t> samples;
  int64_t unit = 1;  // a sample counts as a multiple of so many tokens
};

// What one data-parallel replica gets of some samples.
struct Hand {
  Shape samples;     // their numbers, pass after pass
  Shape pass_sizes;  // a pass may have no sample
};

// The replicas get equal numbers of passes, since they meet in collectives, and passes that run at the same
// time get about equal numbers of tokens. A single replica keeps the samples' order.
std::vector<Hand> deal(Samples samples, const MicroBatchLimit& limit, int64_t replicas);

// Into which a round's groups can be cut, with a sample for every replica in each.
inline int64_t most_chunks(int64_t groups, int64_t answers, int64_t replicas) {
  return std::max<int64_t>(1, groups / ceil_div(replicas, answers));
}

// The samples of one forward pass.
struct Share {
  Samples samples;
  int64_t first_target = 0;  // its number among the replica's
};

// One replica's passes.
struct Passes {
  // For ranks that all have every sample. A sample without an identity gets its number as one.
  static Passes of(Samples all, const Hand& hand);

  std::vector<Share> shares() const;

  std::vector<Sample> samples;
  Shape sizes;
  int64_t all_tokens = 0;    // of every replica
  bool has_gradient = true;  // false where it is known to be zero, which saves the backward pass
};

}  // namespace onefold
