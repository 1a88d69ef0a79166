#pragma once

#include "device/recurrent_layout.h"
#include "model/batch.h"
#include "model/footprint.h"
#include "model/sequence_state.h"
#include "train/shares.h"

namespace onefold {

// Samples laid out for one differentiable forward pass. Where a sample starts like the one before it, as the
// answers to one prompt do, that prefix is computed once, unless dropout gives each sample activations of its
// own. With recurrent layers, only a whole prompt is shared.
class MicroBatch final : public SequenceState {
 public:
  // Every sample has a target. With no sample, the batch is one token that predicts nothing.
  MicroBatch(const ModelSpec& spec, const Share& share, std::optional<RandomKey> dropout_key = {});

  Tensor attend(int64_t layer, const AttentionInputs& inputs) override;
  Tensor convolve(int64_t layer, const Tensor& input, const Tensor& weight) override;
  Tensor recur(int64_t layer, const DeltaProjections& inputs) override;

  const Batch& batch() const { return batch_; }
  const ForwardWork& work() const { return work_; }

  Share share;
  // Each [targets].
  Tensor predicting_rows;  // of the batch
  Tensor targets;
  Tensor cutoffs;  // or undefined

 private:
  void locate_targets();
  void lay_out_recurrence(int64_t conv_width);
  void replay_routes(const ModelSpec& spec);

  Batch batch_;
  AttentionLayout layout_;
  Tensor key_rows_;  // [keys]; undefined where nothing is shared
  ConvLayout conv_layout_;
  ChunkLayout delta_layout_;
  ForwardWork work_;
};

}  // namespace onefold
