#pragma once

#include "device/recurrent_layout.h"
#include "model/batch.h"
#include "model/sequence_state.h"
#include "rollout/kv_cache.h"

namespace onefold {

// Goes on from what a batch's sequences have in the cache, and adds the batch to it.
class PrefillState final : public SequenceState {
 public:
  // Latents are expanded for about so many keys at a time, or else for one sequence.
  static constexpr int64_t kExpandedKeys = 16384;

  // Block tables for each segment of the batch, and one slot if the cache has them.
  PrefillState(const KvCache& cache, const Batch& batch, const std::vector<const BlockTables*>& tables,
               const std::vector<int64_t>& slots = {});

  Tensor attend(const LayerSpec& layer, const AttentionInputs& inputs) override;
  Tensor attend_to_latents(const LayerSpec& layer, const LatentInputs& inputs) override;
  Tensor recur(const LayerSpec& layer, const RecurrentInputs& inputs) override;

 private:
  // Where the batch lies in one pool.
  struct Places {
    // Of the batch's sequences, or with latents of one part of them after another.
    std::vector<PagedLayout> layouts;
    Tensor new_slots;
    // In a ring that goes round, new keys overwrite old ones that the batch still needs. So the layout lists
    // only the old slots, and these rows of the old keys followed by the new are each sequence's.
    Tensor key_rows;
    Tensor stored_rows;  // of the batch: those that stay in the window
  };

  Places in_order(size_t pool, const Batch& batch, const std::vector<const BlockTables*>& tables) const;
  Places round_the_ring(size_t pool, const Batch& batch, const std::vector<const BlockTables*>& tables) const;
  Tensor convolve(int64_t layer, const RecurrentInputs& inputs) const;

  const KvCache& cache_;
  std::vector<Places> places_;  // by pool
  Tensor state_slots_;          // [segments]
  ConvLayout conv_layout_;
  ChunkLayout chunk_layout_;
};

// For a replica that has nothing to prefill while others need its experts. It remembers nothing.
class IdleState final : public SequenceState {
 public:
  Tensor attend(const LayerSpec& /*layer*/, const AttentionInputs& inputs) override { return inputs.query; }
  Tensor attend_to_latents(const LayerSpec& /*layer*/, const LatentInputs& inputs) override {
    return inputs.query;
  }
  Tensor recur(const LayerSpec& /*layer*/, const RecurrentInputs& inputs) override {
    return inputs.after(inputs.channels).value;
  }
};

}  // namespace onefold
