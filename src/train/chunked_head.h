#pragma once

#include "model/decoder.h"
#include "model/footprint.h"
#include "train/objective.h"

namespace onefold {

// The head and the loss, a chunk of rows at a time, so that a batch's logits never exist at once.
class ChunkedHead {
 public:
  // hidden [targets, hidden]; targets [targets]; cutoffs [targets] or undefined.
  ChunkedHead(const Decoder& model, Tensor hidden, Tensor targets, Tensor cutoffs, ScoreRequest request);

  ops::TokenScores scores() const;

  struct Backpropagated {
    Tensor loss;
    Tensor hidden_gradient;  // this rank's term of it
  };
  // Differentiates each chunk while its logits are at hand, and adds to the head's own gradient.
  // `first` is the number of the first target within the step.
  Backpropagated backpropagate(Objective& objective, int64_t first) const;

 private:
  ops::ScoredLogits score_chunk(int64_t begin) const;
  Tensor chunk_of(const Tensor& tensor, int64_t begin) const;

  const ops::Weight& head_;
  const ops::VocabularySplit& vocabulary_;
  HeadSteps steps_;
  Tensor hidden_;
  Tensor targets_;
  Tensor cutoffs_;
  ScoreRequest request_;
};

}  // namespace onefold
