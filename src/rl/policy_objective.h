#pragma once

#include "base/json.h"
#include "parallel/mesh.h"
#include "rollout/trajectory.h"
#include "train/objective.h"

namespace onefold {

enum class KlEstimator : uint8_t { kK1, kK2, kK3, kLowVariance };

struct PolicyLossConfig {
  double temperature = 1;
  bool sequence_ratio = false;  // GSPO
  double clip_low = 0.2;
  double clip_high = 0.28;
  double kl_coefficient = 0;
  KlEstimator kl_estimator = KlEstimator::kLowVariance;
  double entropy_coefficient = 0;
  bool importance_weights = true;
  double importance_clip = 2;
  bool per_token_loss = false;
};

// A trajectory or one branch of it, with what the trainer measured on it before the round's first update.
struct Experience {
  static auto fields(auto& self) {
    return std::tie(self.trajectory, self.old_logprobs, self.reference_logprobs, self.other_branches_targets);
  }

  Trajectory trajectory;
  std::vector<float> old_logprobs;        // none in the round's first step, whose own log-probs serve
  std::vector<float> reference_logprobs;  // none without a KL term
  int64_t other_branches_targets = 0;     // a mean over its episode divides by these too
};

// The GRPO and GSPO loss of one replica's samples. docs/grpo.md gives the formulas.
class PolicyObjective final : public Objective {
 public:
  // The loss is divided by `divisor`, or else by the number of these samples, or of their tokens.
  PolicyObjective(std::span<const Experience> step, const PolicyLossConfig& config,
                  std::optional<int64_t> divisor = {});

  ScoreRequest request() const override { return {.temperature = config_.temperature, .entropy = true}; }
  bool needs_whole_samples() const override { return config_.sequence_ratio; }
  Tensor loss(const ops::TokenScores& scores, int64_t first) override;

  // Sums over the tokens that loss() has seen on any rank. Waits for the device.
  std::map<std::string, double> metric_sums(const Mesh& mesh) const;

 private:
  Tensor mean_by_sample(const Tensor& values, const Tensor& samples) const;

  PolicyLossConfig config_;
  Tensor lengths_;  // [samples]
  // Each [targets].
  Tensor samples_;
  Tensor weights_;
  Tensor advantages_;
  Tensor sampler_logprobs_;
  Tensor old_logprobs_;        // or undefined
  Tensor reference_logprobs_;  // or undefined
  Tensor metric_sums_;
};

// `log_ratio` is the policy's log-prob minus the reference's.
Tensor estimate_kl(const Tensor& log_ratio, KlEstimator estimator);

}  // namespace onefold
