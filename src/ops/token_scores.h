#pragma once

#include "base/tensor.h"

namespace onefold::ops {

// Each [tokens], fp32. As gradients, an undefined one is zero.
struct TokenScores {
  Tensor logprobs;       // over the support that the cut-offs leave
  Tensor full_logprobs;  // over the whole vocabulary
  Tensor entropy;        // over the whole vocabulary; undefined unless asked for
};

// logits [tokens, vocabulary] -> log-softmax of logits / temperature, in fp32.
Tensor tempered_logprobs(const Tensor& logits, double temperature);

// The log-probs of the targets under one chunk of logits, and the gradient of any loss that is built on them.
class TokenScorer {
 public:
  // targets [tokens]. cutoffs [tokens] or undefined: the support is the target and every word whose
  // log-prob is above the cut-off.
  TokenScorer(const Tensor& logits, const Tensor& targets, const Tensor& cutoffs, double temperature,
              bool with_entropy);

  const TokenScores& scores() const { return scores_; }

  // [tokens, vocabulary], fp32. Reuses the scorer's memory.
  Tensor logits_gradient(const TokenScores& gradients) &&;

 private:
  Tensor targets_;  // [tokens, 1]
  double temperature_;
  Tensor logprobs_;
  Tensor support_logprobs_;
  TokenScores scores_;
};

}  // namespace onefold::ops
