#pragma once

#include <limits>
#include <list>

#include "base/random.h"
#include "ops/sample.h"
#include "rollout/block_pool.h"
#include "rollout/trajectory.h"

namespace onefold {

// An answer that is being sampled.
struct Sequence {
  // With a place for each token that is in flight.
  int64_t length() const { return std::ssize(trajectory.tokens); }
  bool needs_a_token() const { return !finished && length() < max_length; }

  Trajectory trajectory;
  RandomKey key;  // of its group
  ops::SamplingRule rule;
  int64_t max_length = 0;
  // How many answers it stands for. A group is one sequence until its prompt is computed.
  int64_t answers = 1;
  BlockTable blocks;
  BlockId slot = 0;      // of its recurrent state, while it has blocks
  int64_t computed = 0;  // tokens whose keys and values are in `blocks`
  // Tokens that the device is drawing and the host has not seen, and the row of the last in its step.
  int64_t in_flight = 0;
  int32_t drawn_row = 0;
  bool ignores_stop_tokens = false;
  bool finished = false;
};

struct SchedulerLimits {
  // A group is never divided, so one may run that is larger than `running_sequences`.
  int64_t slots() const { return std::max(running_sequences, largest_group); }
  int64_t most_tokens() const { return std::min(longest_sequence, blocks * block_tokens); }

  int64_t blocks = 0;
  int64_t block_tokens = 0;
  int64_t running_sequences = 0;
  int64_t prefill_tokens = 0;
  int64_t largest_group = 1;
  int64_t longest_sequence = std::numeric_limits<int64_t>::max();
};

// One forward pass: prefill or decode.
struct StepPlan {
  struct Chunk {
    Sequence* sequence;
    int64_t tokens;  // from sequence->computed on
  };
  struct BlockCopy {
    BlockId from;
    BlockId to;
  };

  bool is_prefill = false;
  std::vector<Chunk> chunks;
  std::vector<BlockCopy> copies;  // to be made before the pass
};

// Continuous batching. The oldest sequences come first: when blocks run out the youngest lose theirs and are
// computed again later, so a pool that holds the longest sequence always makes progress.
class Scheduler {
 public:
  // DeviceProfile explains `counts_shared_blocks`.
  explicit Scheduler(const SchedulerLimits& limits, bool counts_shared_blocks = false)
      : limits_(limits),
        counts_shared_blocks_(counts_shared_blocks),
        pool_(limits.blocks),
        slots_(limits.slots()) {}

  void add(Sequence sequence);
  bool idle() const { return waiting_.empty() && running_.empty(); }

  // A decode step may be planned again without having run, once its copies are made.
  StepPlan plan();
  // Records that a chunk was computed. Returns the sequences that now need their next token: none in the
  // middle of a prompt, and at its end every answer of the group, all on the same blocks but each with a
  // slot of its own.
  std::vector<Sequence*> advance(const StepPlan::Chunk& chunk);
  // Those of which no token is in flight.
  std::vector<Trajectory> take_finished();
  void restart_prefill();

  int64_t preemptions() const { return preemptions_; }
  int64_t free_blocks() const { return pool_.free_blocks(); }

 private:
  StepPlan plan_prefill();
  StepPlan plan_decode();
  bool admit(Sequence& sequence, int64_t running_answers);
  bool needs_block(const Sequence& sequence) const;
  void preempt_youngest();
  void release(Sequence& sequence);

  SchedulerLimits limits_;
  bool counts_shared_blocks_;
  BlockPool pool_;
  BlockPool slots_;
  std::list<Sequence> waiting_;
  std::list<Sequence> running_;
  int64_t preemptions_ = 0;
};

}  // namespace onefold
