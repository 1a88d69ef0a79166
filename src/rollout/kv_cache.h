#pragma once

#include "model/batch.h"
#include "model/sequence_state.h"
#include "model/spec.h"
#include "rollout/scheduler.h"

namespace onefold {

// The memory behind a BlockPool.
class KvCache {
 public:
  KvCache(const ModelSpec& spec, int64_t blocks, int64_t block_tokens);

  int64_t block_tokens() const { return storage_.size(3); }
  // [blocks, block tokens, KV heads, head size]
  Tensor keys(int64_t layer) const { return storage_[layer][0]; }
  Tensor values(int64_t layer) const { return storage_[layer][1]; }

  void copy_blocks(const std::vector<StepPlan::BlockCopy>& copies) const;

 private:
  Tensor storage_;
};

// Writes a batch's keys and values into the cache, and attends over all that its sequences have there.
class PagedState final : public SequenceState {
 public:
  // One block table a segment of the batch.
  PagedState(const KvCache& cache, const Batch& batch, const std::vector<const BlockTable*>& tables);

  Tensor attend(int64_t layer, const Tensor& query, const Tensor& key, const Tensor& value) override;

 private:
  const KvCache& cache_;
  PagedLayout layout_;
  Tensor new_slots_;  // [tokens]
};

}  // namespace onefold
