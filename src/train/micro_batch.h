#pragma once

#include <optional>

#include "model/batch.h"
#include "model/footprint.h"
#include "model/sequence_state.h"
#include "train/sample.h"

namespace onefold {

// How much goes into one forward pass. A sample longer than `tokens` gets a pass of its own.
struct MicroBatchLimit {
  int64_t tokens = 0;
  std::optional<int64_t> samples;
};

// Consecutive ranges that cover `samples`. None mixes samples with and without a gradient.
std::vector<Samples> split_into_micro_batches(Samples samples, const MicroBatchLimit& limit);

// Samples laid out for one differentiable forward pass. Where a sample starts like the one before it, as the
// answers to one prompt do, that prefix is computed once.
class MicroBatch final : public SequenceState {
 public:
  // Every sample has a target. With `dropout_keys`, one a sample, no prefix is shared, since each sample then
  // has its own activations.
  MicroBatch(Samples samples, const std::vector<RandomKey>& dropout_keys);

  Tensor attend(int64_t layer, const Tensor& query, const Tensor& key, const Tensor& value) override;

  const Batch& batch() const { return batch_; }
  const ForwardWork& work() const { return work_; }

  // Each [targets].
  Tensor predicting_rows;  // of the batch
  Tensor targets;
  Tensor cutoffs;  // or undefined

 private:
  Batch batch_;
  AttentionLayout layout_;
  Tensor key_rows_;  // [keys]; undefined where nothing is shared
  ForwardWork work_;
};

}  // namespace onefold
