#pragma once

#include "base/interface.h"
#include "ops/token_scores.h"

namespace onefold {

struct ScoreRequest {
  double temperature = 1;
  bool entropy = false;
};

// Turns the scores of a replica's targets, numbered through all its passes, into its part of the step's loss.
class Objective : public Interface {
 public:
  virtual ScoreRequest request() const { return {}; }

  // Whether loss() must see whole samples. That costs a second pass through the head.
  virtual bool needs_whole_samples() const { return false; }

  // The share of the step's loss that falls to the targets from `first` on. It is normalised by totals of the
  // whole step, so the shares add up alike however the step is cut. Each target comes once.
  virtual Tensor loss(const ops::TokenScores& scores, int64_t first) = 0;
};

// The mean negative log-prob over a step's targets.
class CrossEntropy final : public Objective {
 public:
  explicit CrossEntropy(int64_t targets) : targets_(targets) {}

  Tensor loss(const ops::TokenScores& scores, int64_t /*first*/) override {
    return -scores.logprobs.sum() / targets_;
  }

 private:
  int64_t targets_;
};

}  // namespace onefold
