#pragma once

#include "base/random.h"
#include "ops/sample.h"
#include "rollout/kv_pools.h"
#include "rollout/trajectory.h"

namespace onefold {

// An answer that is being sampled.
struct Sequence {
  // With a place for each token that is in flight.
  int64_t length() const { return std::ssize(trajectory.tokens); }
  Slice uncomputed() const { return {computed, length() - computed}; }
  bool needs_a_token() const { return !finished && length() < max_length; }

  Trajectory trajectory;
  RandomKey key;  // of its group
  ops::SamplingRule rule;
  int64_t max_length = 0;
  // How many answers it stands for. A group is one sequence until its prompt is computed.
  int64_t answers = 1;
  BlockTables blocks;
  BlockId slot = 0;      // of its recurrent state, while it has blocks
  int64_t computed = 0;  // tokens whose keys and values are in `blocks`
  // Tokens that the device is drawing and the host has not seen, and the row of the last in its step.
  int64_t in_flight = 0;
  int32_t drawn_row = 0;
  bool ignores_stop_tokens = false;
  std::vector<std::string> stop_strings;
  std::string last_text;  // as much as a stop string may have begun in
  bool streams = false;
  int64_t shared_tokens = 0;  // it goes into the prefix cache when so many are computed
  bool is_stale = false;      // some of its blocks are from older weights
  bool is_aborted = false;
  bool finished = false;
};

}  // namespace onefold
