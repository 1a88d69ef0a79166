#include "rl/policy_objective.h"

#include <array>

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "device/backend.h"

namespace onefold {
namespace {

constexpr std::array kMetricNames{"train/entropy", "train/kl_loss", "train/pg_clipfrac", "train/tis",
                                  "train/train_rollout_logprob_abs_diff"};

// Beyond this exp() soon overflows, and then even a clipped token has a gradient of NaN.
constexpr double kLargestLogRatio = 20;

Tensor bounded_exp(const Tensor& log_ratio) {
  return log_ratio.clamp(-kLargestLogRatio, kLargestLogRatio).exp();
}

Tensor flattened(std::span<const Experience> step, const auto& values_of) {
  std::vector<float> all;
  for (const Experience& experience : step) std::ranges::copy(values_of(experience), std::back_inserter(all));
  return all.empty() ? Tensor() : to_tensor(all, backend().device());
}

}  // namespace

Tensor estimate_kl(const Tensor& log_ratio, KlEstimator estimator) {
  if (estimator == KlEstimator::kK1) return log_ratio;
  if (estimator == KlEstimator::kK2) return log_ratio.square() / 2;
  if (estimator == KlEstimator::kK3) return (-log_ratio).expm1() + log_ratio;
  return estimate_kl(log_ratio.clamp(-kLargestLogRatio, kLargestLogRatio), KlEstimator::kK3).clamp(-10, 10);
}

PolicyObjective::PolicyObjective(std::span<const Experience> step, const PolicyLossConfig& config,
                                 std::optional<int64_t> divisor)
    : config_(config),
      sampler_logprobs_(flattened(step, [](const Experience& e) { return e.trajectory.logprobs; })),
      old_logprobs_(flattened(step, std::mem_fn(&Experience::old_logprobs))),
      reference_logprobs_(flattened(step, std::mem_fn(&Experience::reference_logprobs))),
      metric_sums_(at::zeros({kMetricNames.size()}, backend().options().dtype(at::kFloat))) {
  if (step.empty()) return;
  std::vector<int64_t> samples;
  std::vector<float> lengths;
  std::vector<float> advantages;
  std::vector<float> episode_lengths;
  for (const Experience& experience : step) {
    const size_t length = experience.trajectory.logprobs.size();
    samples.insert(samples.end(), length, std::ssize(lengths));
    advantages.insert(advantages.end(), length, static_cast<float>(experience.trajectory.advantage));
    lengths.push_back(static_cast<float>(length));
    episode_lengths.insert(episode_lengths.end(), length,
                           static_cast<float>(length + experience.other_branches_targets));
  }
  const at::Device device = backend().device();
  lengths_ = to_tensor(lengths, device);
  samples_ = to_tensor(samples, device);
  advantages_ = to_tensor(advantages, device);
  weights_ = config.per_token_loss
                 ? advantages_.new_full(advantages_.sizes(), ratio(1, divisor.value_or(std::ssize(samples))))
                 : (to_tensor(episode_lengths, device) * divisor.value_or(std::ssize(step))).reciprocal();
}

Tensor PolicyObjective::mean_by_sample(const Tensor& values, const Tensor& samples) const {
  return (at::zeros_like(lengths_).index_add(0, samples, values) / lengths_).index_select(0, samples);
}

Tensor PolicyObjective::loss(const ops::TokenScores& scores, int64_t first) {
  const auto here = [&](const Tensor& of_step) { return of_step.narrow(0, first, scores.logprobs.size(0)); };
  const Tensor old = old_logprobs_.defined() ? here(old_logprobs_) : scores.logprobs.detach();
  const Tensor log_ratio = scores.logprobs - old;
  const Tensor policy_ratio =
      bounded_exp(config_.sequence_ratio ? mean_by_sample(log_ratio, here(samples_)) : log_ratio);

  const Tensor unclipped = -policy_ratio * here(advantages_);
  const Tensor clipped = -policy_ratio.clamp(1 - config_.clip_low, 1 + config_.clip_high) * here(advantages_);
  const Tensor is_clipped = clipped > unclipped;
  const Tensor sampler_gap = old - here(sampler_logprobs_);
  const Tensor importance = bounded_exp(sampler_gap).clamp_max(config_.importance_clip);
  const Tensor kl = reference_logprobs_.defined()
                        ? estimate_kl(scores.full_logprobs - here(reference_logprobs_), config_.kl_estimator)
                        : at::zeros_like(old);

  Tensor token_loss = clipped.where(is_clipped, unclipped);
  if (config_.importance_weights) token_loss = token_loss * importance;
  if (config_.kl_coefficient != 0) token_loss = token_loss + (config_.kl_coefficient * kl);
  if (config_.entropy_coefficient != 0)
    token_loss = token_loss - (config_.entropy_coefficient * scores.entropy);

  metric_sums_ += at::stack({scores.entropy, kl, is_clipped.to(at::kFloat), importance, sampler_gap.abs()})
                      .detach()
                      .sum(1);
  return (token_loss * here(weights_)).sum();
}

std::map<std::string, double> PolicyObjective::metric_sums(const Mesh& mesh) const {
  const auto sums = to_vector<double>(mesh.sum_over_replicas(metric_sums_.clone()));
  std::map<std::string, double> by_name;
  for (size_t i = 0; i < kMetricNames.size(); ++i) by_name[kMetricNames.at(i)] = sums[i];
  return by_name;
}

}  // namespace onefold
