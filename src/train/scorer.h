#pragma once

#include "model/decoder.h"
#include "train/micro_batch.h"
#include "train/objective.h"

namespace onefold {

// The scores of every target, in order, with no gradient.
ops::TokenScores score_micro_batch(const Decoder& model, MicroBatch& micro, const ScoreRequest& request,
                                   const ForwardOptions& options = {});

// The same over as many passes as it takes, with no dropout.
// Every sample has a target.
ops::TokenScores score_samples(const Decoder& model, Samples samples, const MicroBatchLimit& limit,
                               const ScoreRequest& request = {}, const ForwardOptions& options = {});

}  // namespace onefold
