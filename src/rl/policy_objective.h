#pragma once

#include "parallel/mesh.h"
#include "rl/experience.h"
#include "rl/kl.h"
#include "rl/surrogate.h"
#include "train/objective.h"

namespace onefold {

// The weight old / sampler, which corrects for the gap between the two.
struct ImportanceRule {
  // A token's own, or the product or the geometric mean over its answer. With a mask, that mean only decides
  // which answers are dropped.
  enum class Level : uint8_t { kToken, kProduct, kMean };

  bool is_used = true;
  double floor = 0;
  double ceiling = 2;
  bool masks = false;  // a weight outside the bounds is 0, and not the bound
  Level level = Level::kToken;
};

// Drops an answer with a negative advantage once the policy has moved away from it.
struct OffPolicyMask {
  double threshold = 1e-4;  // on the mean fall of its log-probs
  bool is_against_sampler = false;
};

struct PolicyLossConfig {
  double temperature = 1;
  Surrogate surrogate;
  bool sequence_ratio = false;  // GSPO
  double kl_coefficient = 0;
  KlEstimator kl_estimator = KlEstimator::kLowVariance;
  bool weights_kl = false;  // by the probability ratio, which makes its gradient unbiased
  double entropy_coefficient = 0;
  double teacher_coefficient = 0;  // for experiences that have no advantages by token
  ImportanceRule importance;
  std::optional<OffPolicyMask> off_policy_mask;
  // Else it is a mean over answers, each divided by its length or by the fixed one.
  bool per_token_loss = false;
  std::optional<int64_t> fixed_length;
};

using MetricSums = std::map<std::string, double>;

// The policy-gradient loss of one replica's samples. docs/grpo.md gives the formulas.
class PolicyObjective final : public TokenObjective {
 public:
  // The loss is divided by `divisor`, or else by the number of these samples, or of their tokens.
  PolicyObjective(std::span<const Experience> step, const PolicyLossConfig& config,
                  std::optional<int64_t> divisor = {});

  ScoreRequest request() const override { return {.temperature = config_.temperature, .entropy = true}; }
  bool needs_whole_samples() const override;
  Tensor loss(const ops::TokenScores& scores, int64_t first) override;

  // Sums over the tokens that loss() has seen on any rank. Waits for the device.
  MetricSums metric_sums(const Mesh& mesh) const;

 private:
  // For each token.
  Tensor sum_by_sample(const Tensor& values, const Tensor& samples) const;
  Tensor mean_by_sample(const Tensor& values, const Tensor& samples) const;

  PolicyLossConfig config_;
  Tensor lengths_;  // [samples]
  // Each [targets].
  Tensor samples_;
  Tensor weights_;
  Tensor advantages_;
  Tensor sampler_logprobs_;
  std::map<std::string, Tensor> streams_;  // those that the samples have
  Tensor metric_sums_;
};

}  // namespace onefold
