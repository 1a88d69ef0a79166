#pragma once

#include "base/tensor.h"

namespace onefold {

enum class KlEstimator : uint8_t { kK1, kK2, kK3, kLowVariance };

// Beyond this exp() soon overflows, and then even a clipped token has a gradient of NaN.
constexpr double kLargestLogRatio = 20;

// `log_ratio` is the policy's log-prob minus the reference's.
inline Tensor estimate_kl(const Tensor& log_ratio, KlEstimator estimator) {
  if (estimator == KlEstimator::kK1) return log_ratio;
  if (estimator == KlEstimator::kK2) return log_ratio.square() / 2;
  if (estimator == KlEstimator::kK3) return (-log_ratio).expm1() + log_ratio;
  return estimate_kl(log_ratio.clamp(-kLargestLogRatio, kLargestLogRatio), KlEstimator::kK3).clamp(-10, 10);
}

}  // namespace onefold
