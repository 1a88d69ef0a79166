#pragma once

#include "device/recurrent_layout.h"
#include "model/batch.h"
#include "model/sequence_state.h"
#include "rollout/kv_cache.h"

namespace onefold {

// Goes on from what a batch's sequences have in the cache, and adds the batch to it.
class PrefillState final : public SequenceState {
 public:
  // One block table per segment of the batch, and one slot if the cache has them.
  PrefillState(const KvCache& cache, const Batch& batch, const std::vector<const BlockTable*>& tables,
               const std::vector<int64_t>& slots = {});

  Tensor attend(int64_t layer, const AttentionInputs& inputs) override;
  Tensor convolve(int64_t layer, const Tensor& input, const Tensor& weight) override;
  Tensor recur(int64_t layer, const DeltaProjections& inputs) override;

 private:
  const KvCache& cache_;
  PagedLayout layout_;
  Tensor new_slots_;    // [tokens], among the keys
  Tensor state_slots_;  // [segments]
  ConvLayout conv_layout_;
  ChunkLayout chunk_layout_;
};

// For a replica that has nothing to prefill while others need its experts. It remembers nothing.
class IdleState final : public SequenceState {
 public:
  Tensor attend(int64_t /*layer*/, const AttentionInputs& inputs) override { return inputs.query; }
  Tensor convolve(int64_t /*layer*/, const Tensor& input, const Tensor& /*weight*/) override { return input; }
  Tensor recur(int64_t /*layer*/, const DeltaProjections& inputs) override { return inputs.value; }
};

}  // namespace onefold
