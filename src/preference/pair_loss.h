#pragma once

#include "base/tensor.h"

namespace onefold {

enum class PairLossKind : uint8_t { kSigmoid, kIpo, kSimpo, kOrpo, kRewardModel };

// docs/preferences.md gives the formulas.
struct PairLoss {
  // Each [pairs, 2], with the chosen answer first. A score is an answer's summed log-prob, or its reward.
  struct Inputs {
    Tensor scores;
    Tensor reference;  // its scores; 0 where none is needed
    Tensor lengths;
    Tensor margins;  // [pairs]
  };

  bool needs_reference() const { return kind == PairLossKind::kSigmoid || kind == PairLossKind::kIpo; }
  // Of the chosen answers' mean negative log-prob, and whether that covers their prompts too.
  double total_nll_weight() const { return nll_weight + (trains_prompts() ? 1 : 0); }
  bool trains_prompts() const { return kind == PairLossKind::kOrpo; }

  // [pairs], without that term.
  Tensor of(const Inputs& inputs) const;
  // [pairs, 2]: what the model implies each answer is worth.
  Tensor rewards(const Inputs& inputs) const;

  PairLossKind kind = PairLossKind::kSigmoid;
  double beta = 0.1;
  double simpo_gamma = 1;
  double nll_weight = 0;
  double centering = 0;
};

}  // namespace onefold
