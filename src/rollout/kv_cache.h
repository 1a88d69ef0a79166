#pragma once

#include "device/attention_layout.h"
#include "device/step_inputs.h"
#include "model/spec.h"
#include "rollout/scheduler.h"

namespace onefold {

// The memory behind a Scheduler's blocks and slots, for this rank's heads: the attention layers' keys and
// values by block, and the DeltaNet layers' states by slot. It never moves.
class KvCache {
 public:
  // Beyond the scheduler's blocks and slots there is a place for the rows that pad a step, and one for a
  // probe.
  struct Spare {
    BlockTable blocks;
    BlockId slot;
  };
  static constexpr int64_t kSpareSlots = 2;
  static constexpr int64_t kProbeTokens = 64;
  static int64_t spare_blocks(int64_t block_tokens) { return 1 + ceil_div(kProbeTokens, block_tokens); }

  KvCache(const ModelSpec& spec, int64_t tensor_ranks, const SchedulerLimits& limits);

  const Spare& for_padding() const { return padding_; }
  const Spare& for_probe() const { return probe_; }

  int64_t block_tokens() const { return storage_.size(3); }
  int64_t key_slot(const BlockTable& table, int64_t position) const {
    return (table[position / block_tokens()] * block_tokens()) + (position % block_tokens());
  }
  KvPages pages(int64_t layer) const { return {storage_[layer][0], storage_[layer][1]}; }
  // With every key listed. One table per sequence.
  PagedLayout paged(AttentionLayout layout, const std::vector<const BlockTable*>& tables) const;
  void make_copies(const StepPlan& plan) const;

  bool has_slots() const { return states_.defined(); }
  int64_t conv_width() const { return windows_.size(2) + 1; }
  Tensor windows(int64_t layer) const { return windows_[layer]; }  // [slots, conv width - 1, channels]
  Tensor states(int64_t layer) const { return states_[layer]; }    // [slots, heads, value size, key size]
  Tensor scales(int64_t layer) const { return scales_[layer]; }    // [slots, heads, value size]
  void clear_slot(BlockId slot) const;
  void copy_slot(BlockId from, BlockId to) const;

 private:
  Tensor storage_;
  Tensor windows_;
  Tensor states_;
  Tensor scales_;
  Spare padding_;
  Spare probe_;
};

}  // namespace onefold
