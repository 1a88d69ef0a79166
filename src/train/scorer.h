#pragma once

#include "model/decoder.h"
#include "train/objective.h"
#include "train/shares.h"

namespace onefold {

// With no gradient. On the last stage, `use` gets the hidden states that predict this rank's targets of each
// micro-batch.
void run_forward(const Decoder& model, const Passes& passes, const ForwardOptions& options,
                 const std::function<void(const MicroBatch&, const Tensor& hidden)>& use);

// [3, the replica's targets], as the fields of TokenScores, with no gradient. Only the last stage has them.
Tensor score_passes(const Decoder& model, const Passes& passes, const ScoreRequest& request,
                    const ForwardOptions& options = {});

// The scores of every target of `samples`, in order, with no gradient. Every rank calls it, and gets them
// all.
ops::TokenScores score_samples(const Decoder& model, Samples samples, const MicroBatchLimit& limit,
                               const ScoreRequest& request = {}, const ForwardOptions& options = {});

}  // namespace onefold
