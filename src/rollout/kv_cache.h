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
    BlockTables blocks;
    BlockId slot;
  };
  static constexpr int64_t kSpareSlots = 2;
  static constexpr int64_t kProbeTokens = 64;
  static int64_t spare_blocks(int64_t block_tokens) { return 1 + ceil_div(kProbeTokens, block_tokens); }

  KvCache(const ModelSpec& spec, int64_t tensor_ranks, const SchedulerLimits& limits);

  const Spare& for_padding() const { return padding_; }
  const Spare& for_probe() const { return probe_; }

  const std::vector<Paging>& pagings() const { return pagings_; }
  size_t pool_of(const LayerSpec& layer) const { return layer.attention.window > 0 ? pools_.size() - 1 : 0; }
  KvPages pages(const LayerSpec& layer) const;
  bool has_latents() const { return pools_.front().are_latent; }
  // With the first keys of each sequence's table listed, as many as the layout has.
  PagedLayout paged(size_t pool, AttentionLayout layout, std::span<const BlockTables* const> tables) const;
  void make_copies(const StepPlan& plan) const;

  bool has_slots() const { return states_.defined(); }
  int64_t conv_width() const { return windows_.size(2) + 1; }
  Tensor windows(int64_t layer) const { return windows_[layer]; }  // [slots, conv width - 1, channels]
  Tensor states(int64_t layer) const { return states_[layer]; }    // [slots, heads, value size, key size]
  Tensor scales(int64_t layer) const { return scales_[layer]; }    // [slots, heads, value size]
  void clear_slot(BlockId slot) const;
  void copy_slot(BlockId from, BlockId to) const;

 private:
  // Each [layers, blocks, block tokens, KV heads, size].
  std::vector<KvPages> pools_;
  std::vector<Paging> pagings_;
  Shape places_in_pool_;  // by attention layer
  Tensor windows_;
  Tensor states_;
  Tensor scales_;
  Spare padding_;
  Spare probe_;
};

}  // namespace onefold
