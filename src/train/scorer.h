#pragma once

#include "model/decoder.h"
#include "train/objective.h"
#include "train/shares.h"

namespace onefold {

// The scores of every target of `samples`, in order, with no gradient. Every rank calls it, and gets them
// all.
ops::TokenScores score_samples(const Decoder& model, Samples samples, const MicroBatchLimit& limit,
                               const ScoreRequest& request = {}, const ForwardOptions& options = {});

}  // namespace onefold
