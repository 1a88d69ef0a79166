#pragma once

#include "device/recurrent_layout.h"
#include "model/batch.h"
#include "model/footprint.h"
#include "model/sequence_state.h"
#include "ops/attention.h"
#include "train/shares.h"

namespace onefold {

// Samples laid out for one differentiable forward pass. Where a sample starts like the one before it, as the
// answers to one prompt do, that prefix is computed once, unless dropout gives each sample activations of its
// own. With recurrent layers, only a whole prompt is shared.
//
// Each context rank computes a part of the tokens, and scores a part of the targets.
class MicroBatch final : public SequenceState {
 public:
  // Every sample has a target. Tokens that predict nothing are added until each context rank has one.
  MicroBatch(const ModelSpec& spec, const Share& share, std::optional<RandomKey> dropout_key = {},
             const Group& context = {});

  Tensor attend(const LayerSpec& layer, const AttentionInputs& inputs) override;
  Tensor attend_to_latents(const LayerSpec& layer, const LatentInputs& inputs) override;
  Tensor recur(const LayerSpec& layer, const RecurrentInputs& inputs) override;

  // With this rank's tokens.
  const Batch& batch() const { return batch_; }
  // Of all context ranks.
  const ForwardWork& work() const { return work_; }
  const ops::ContextSplit& token_split() const { return tokens_; }
  const ops::ContextSplit& target_split() const { return targets_; }

  // The final hidden states of batch() -> those that predict this rank's targets.
  Tensor predictors(const Tensor& hidden) const;
  // Its number among the replica's.
  int64_t first_own_target() const { return share.first_target + targets_.own().start; }

  Share share;
  // Each [own targets].
  Tensor targets;
  Tensor cutoffs;  // or undefined

 private:
  void locate_targets();
  void divide_targets(Shape predictors, const Shape& tokens, const std::vector<float>& cutoff_values);
  void lay_out_recurrence(int64_t conv_width);
  void replay_routes(const ModelSpec& spec);
  Tensor attend_to_heads(ops::AttentionHeads heads, int64_t window);
  RecurrentInputs for_own_heads(const RecurrentInputs& inputs) const;

  Batch batch_;
  ops::ContextSplit tokens_;
  ops::ContextSplit targets_;
  Tensor predicting_rows_;  // of batch()
  Shape predicting_rows_by_rank_;
  AttentionLayout layout_;
  Tensor key_rows_;  // [keys]; undefined where nothing is shared
  ConvLayout conv_layout_;
  ChunkLayout delta_layout_;
  ForwardWork work_;
};

}  // namespace onefold
