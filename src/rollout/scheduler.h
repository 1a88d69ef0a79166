#pragma once

#include <limits>
#include <list>

#include "model/spec.h"
#include "rollout/prefix_cache.h"
#include "rollout/sequence.h"

namespace onefold {

struct SchedulerLimits {
  // A group is never divided, so one may run that is larger than `running_sequences`.
  int64_t slots() const { return std::max(running_sequences, largest_group); }
  // With those that only the prefix cache fills.
  int64_t state_slots() const { return slots() + (caches_prefixes ? ceil_div(slots(), 4) : 0); }
  // What a sequence of so many tokens has in the largest pool.
  int64_t held(int64_t tokens) const { return pagings().front().held(tokens); }
  int64_t most_tokens() const {
    return held(longest_sequence) <= blocks * block_tokens ? longest_sequence : blocks * block_tokens;
  }
  SchedulerLimits with_window_of(const ModelSpec& spec) const;
  // Any pool with a window is the last.
  std::vector<Paging> pagings() const;

  int64_t blocks = 0;
  int64_t block_tokens = 0;
  int64_t running_sequences = 0;
  int64_t prefill_tokens = 0;
  int64_t largest_group = 1;
  int64_t longest_sequence = std::numeric_limits<int64_t>::max();
  bool caches_prefixes = false;
  int64_t window = 0;
  bool every_layer_slides = false;
};

// One forward pass: prefill or decode.
struct StepPlan {
  struct Chunk {
    Sequence* sequence;
    int64_t tokens;  // from sequence->computed on
  };

  bool is_prefill = false;
  std::vector<Chunk> chunks;
  // To be made before the pass.
  std::vector<BlockCopy> copies;
  std::vector<BlockCopy> slot_copies;
};

// Continuous batching. The oldest sequences come first: when blocks run out the youngest lose theirs and are
// computed again later, so a pool that holds the longest sequence always makes progress. Before that, the
// prefix cache gives way.
class Scheduler {
 public:
  // DeviceProfile explains `counts_shared_blocks`.
  explicit Scheduler(const SchedulerLimits& limits, bool counts_shared_blocks = false,
                     bool has_states = false)
      : limits_(limits),
        counts_shared_blocks_(counts_shared_blocks),
        has_states_(has_states),
        pools_(limits.pagings()),
        slots_(limits.state_slots()) {}

  void add(Sequence sequence);
  // Ends it with no result, and drops what it has left in the prefix cache.
  void abort(int64_t request);
  bool idle() const { return waiting_.empty() && running_.empty(); }

  // A decode step may be planned again without having run, once its copies are made.
  StepPlan plan();
  // Records that a chunk was computed. Returns the sequences that now need their next token: none in the
  // middle of a prompt, and at its end every answer of the group, all on the same blocks but each with a
  // slot of its own.
  std::vector<Sequence*> advance(const StepPlan::Chunk& chunk);
  // After advance(): caches what other prompts may share, if the sequence has just got there. Its state must
  // then be copied into the slot that this returns.
  std::optional<BlockId> cache_prompt(const Sequence& sequence);
  // Those of which no token is in flight.
  std::vector<Trajectory> take_finished();
  // Empties the prefix cache, and keeps the running sequences out of it. Half-computed prompts start again.
  void on_new_weights();

  int64_t preemptions() const { return preemptions_; }
  int64_t free_blocks() const { return pools_.free_blocks(); }

 private:
  StepPlan plan_prefill();
  StepPlan plan_decode();
  bool admit(Sequence& sequence, int64_t running_answers, StepPlan& plan);
  bool is_about_to_be_cached(const Sequence& sequence, int64_t cached, const StepPlan& plan) const;
  void continue_from(const PrefixCache::Hit& hit, Sequence& sequence, StepPlan& plan);
  void cache(const Sequence& sequence, BlockId slot, std::optional<int64_t> request);
  BlockId allocate_slot();
  void unshare_slot(BlockId& slot, StepPlan& plan);
  // Evicts from the prefix cache until its tokens have blocks to go into. False if that is not enough.
  bool make_room(const Sequence& sequence);
  void preempt_youngest();
  void release(Sequence& sequence);

  SchedulerLimits limits_;
  bool counts_shared_blocks_;
  bool has_states_;
  KvPools pools_;
  BlockPool slots_;
  PrefixCache cache_{pools_, slots_};
  std::list<Sequence> waiting_;
  std::list<Sequence> running_;
  int64_t preemptions_ = 0;
};

}  // namespace onefold
