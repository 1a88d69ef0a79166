#pragma once

#include <cstdint>

namespace onefold {

// The router of DeepSeek and GLM. An expert's score is the sigmoid of its logit, and it is chosen by that
// plus a bias. Only the `kept_groups` whose two best experts sum highest take part. The scores of the chosen,
// without the bias, are their weights: normalised or not, and then times `scale`.
struct SigmoidRule {
  bool operator==(const SigmoidRule&) const = default;

  int64_t groups = 1;
  int64_t kept_groups = 1;
  double scale = 1;
};

// Sigmoids may all underflow, so this is added to the sum that normalises them.
constexpr double kSigmoidSumEpsilon = 1e-20;

}  // namespace onefold
