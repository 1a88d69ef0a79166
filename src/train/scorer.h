#pragma once

#include "model/decoder.h"
#include "train/micro_batch.h"
#include "train/objective.h"

namespace onefold {

// The scores of every target of `samples`, in order, with no gradient and no dropout.
// Every sample has a target.
ops::TokenScores score_samples(const Decoder& model, Samples samples, const MicroBatchLimit& limit,
                               const ScoreRequest& request = {}, const ForwardOptions& options = {});

}  // namespace onefold
