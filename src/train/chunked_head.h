#pragma once

#include "model/decoder.h"
#include "train/micro_batch.h"
#include "train/objective.h"

namespace onefold {

// Asks for the gradient of each chunk's logits in turn. Adds to the head's own gradient, and returns this
// rank's term of that of `hidden`.
Tensor backpropagate_head(const Decoder& model, const Tensor& hidden,
                          const std::function<Tensor(Slice rows)>& logits_gradient);

// The scores of this rank's targets in a micro-batch. A reward model gives its rewards, in place of both
// log-probs.
class ChunkedHead {
 public:
  // hidden [targets, hidden]
  ChunkedHead(const Decoder& model, const MicroBatch& micro, Tensor hidden, ScoreRequest request)
      : model_(model), micro_(micro), hidden_(std::move(hidden)), request_(request) {}

  ops::TokenScores scores() const;
  ops::ScoredLogits score(Slice rows) const;

 private:
  const Decoder& model_;
  const MicroBatch& micro_;
  Tensor hidden_;
  ScoreRequest request_;
};

}  // namespace onefold
