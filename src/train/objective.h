#pragma once

#include "base/interface.h"
#include "ops/token_scores.h"

namespace onefold {

class Decoder;
class MicroBatch;

struct HeadResult {
  Tensor loss;
  Tensor hidden_gradient;  // this rank's term of it; undefined while autograd is off
};

// Turns a replica's targets, numbered through all its passes, into its part of the step's loss. That is
// normalised by totals of the whole step, so the parts add up alike however the step is cut.
class Objective : public Interface {
 public:
  // `hidden` [targets, hidden] predicts this rank's targets. If autograd is on, this also adds to the
  // head's own gradient. Each target comes once.
  virtual HeadResult apply(const Decoder& model, const MicroBatch& micro, const Tensor& hidden) = 0;
};

struct ScoreRequest {
  double temperature = 1;
  bool entropy = false;
};

// An objective that needs only a few scores of each target.
class TokenObjective : public Objective {
 public:
  HeadResult apply(const Decoder& model, const MicroBatch& micro, const Tensor& hidden) final;

  virtual ScoreRequest request() const { return {}; }
  // Whether loss() must see whole micro-batches. That costs a second pass through the head, and only the
  // first context rank then calls it.
  virtual bool needs_whole_samples() const { return false; }
  // The share of the step's loss that falls to the targets from `first` on.
  virtual Tensor loss(const ops::TokenScores& scores, int64_t first) = 0;
};

// The mean negative log-prob over a step's targets.
class CrossEntropy final : public TokenObjective {
 public:
  explicit CrossEntropy(int64_t targets) : targets_(targets) {}

  Tensor loss(const ops::TokenScores& scores, int64_t /*first*/) override {
    return -scores.logprobs.sum() / targets_;
  }

 private:
  int64_t targets_;
};

}  // namespace onefold
