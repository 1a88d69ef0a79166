#pragma once

#include "base/tensor.h"

namespace onefold {

// A token's loss, from its advantage and the change in its probability. docs/grpo.md gives the formulas.
struct Surrogate {
  enum class Kind : uint8_t { kClipped, kCispo, kSapo, kReinforce };
  struct Result {
    Tensor loss;
    Tensor is_clipped;
  };

  // Each [targets].
  Result of(const Tensor& logprobs, const Tensor& policy_ratio, const Tensor& advantages) const;

  Kind kind = Kind::kClipped;
  double clip_low = 0.2;
  double clip_high = 0.28;
  std::optional<double> dual_clip;  // the largest ratio that counts for a negative advantage
  double positive_temperature = 1;  // of SAPO's gate
  double negative_temperature = 1.05;
};

}  // namespace onefold
