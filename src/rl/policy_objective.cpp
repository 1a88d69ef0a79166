#include "rl/policy_objective.h"

#include <array>

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "device/backend.h"

namespace onefold {
namespace {

constexpr std::array kMetricNames{"train/entropy",
                                  "train/kl_loss",
                                  "train/pg_clipfrac",
                                  "train/tis",
                                  "train/train_rollout_logprob_abs_diff",
                                  "train/teacher_kl",
                                  "train/masked_ratio"};

Tensor bounded_exp(const Tensor& log_ratio) {
  return log_ratio.clamp(-kLargestLogRatio, kLargestLogRatio).exp();
}

Tensor flattened(std::span<const Experience> step, const auto& values_of) {
  std::vector<float> all;
  for (const Experience& experience : step) std::ranges::copy(values_of(experience), std::back_inserter(all));
  return all.empty() ? Tensor() : to_tensor(all, backend().device());
}

}  // namespace

PolicyObjective::PolicyObjective(std::span<const Experience> step, const PolicyLossConfig& config,
                                 std::optional<int64_t> divisor)
    : config_(config),
      sampler_logprobs_(flattened(step, [](const Experience& e) { return e.trajectory.logprobs; })),
      metric_sums_(at::zeros({kMetricNames.size()}, backend().options().dtype(at::kFloat))) {
  if (step.empty()) return;
  for (const char* name : stream::kAll) {
    if (const Tensor values = flattened(step, [&](const Experience& e) { return e.stream(name); });
        values.defined())
      streams_[name] = values;
  }
  std::vector<int64_t> samples;
  std::vector<float> lengths;
  std::vector<float> advantages;
  std::vector<float> episode_lengths;
  for (const Experience& experience : step) {
    const int64_t length = std::ssize(experience.trajectory.logprobs);
    samples.insert(samples.end(), length, std::ssize(lengths));
    advantages.insert(advantages.end(), length, static_cast<float>(experience.trajectory.advantage));
    lengths.push_back(static_cast<float>(length));
    episode_lengths.insert(
        episode_lengths.end(), length,
        static_cast<float>(config.fixed_length.value_or(length + experience.other_branches_targets)));
  }
  const at::Device device = backend().device();
  lengths_ = to_tensor(lengths, device);
  samples_ = to_tensor(samples, device);
  advantages_ = to_tensor(advantages, device);
  weights_ = config.per_token_loss
                 ? advantages_.new_full(advantages_.sizes(), ratio(1, divisor.value_or(std::ssize(samples))))
                 : (to_tensor(episode_lengths, device) * divisor.value_or(std::ssize(step))).reciprocal();
}

bool PolicyObjective::needs_whole_samples() const {
  const auto& mask = config_.off_policy_mask;
  // Until the first update the policy is the old one, so no answer has fallen behind that.
  const bool may_mask = mask && (mask->is_against_sampler || streams_.contains(stream::kOldLogprobs));
  return config_.sequence_ratio || config_.importance.level != ImportanceRule::Level::kToken || may_mask;
}

Tensor PolicyObjective::sum_by_sample(const Tensor& values, const Tensor& samples) const {
  return at::zeros_like(lengths_).index_add(0, samples, values).index_select(0, samples);
}

Tensor PolicyObjective::mean_by_sample(const Tensor& values, const Tensor& samples) const {
  return sum_by_sample(values, samples) / lengths_.index_select(0, samples);
}

Tensor PolicyObjective::loss(const ops::TokenScores& scores, int64_t first) {
  const auto here = [&](const Tensor& of_step) { return of_step.narrow(0, first, scores.logprobs.size(0)); };
  const auto stream_or = [&](const char* name, const Tensor& otherwise) {
    return streams_.contains(name) ? here(streams_.at(name)) : otherwise;
  };
  const Tensor samples = here(samples_);
  const Tensor old = stream_or(stream::kOldLogprobs, scores.logprobs.detach());
  const Tensor zeros = at::zeros_like(old);

  Tensor advantages = here(advantages_);
  Tensor teacher_kl = zeros;
  if (streams_.contains(stream::kTeacherLogprobs)) {
    teacher_kl = stream_or(stream::kOldFullLogprobs, scores.full_logprobs.detach()) -
                 stream_or(stream::kTeacherLogprobs, {});
    advantages = advantages - (config_.teacher_coefficient * teacher_kl);
  }
  advantages = stream_or(stream::kAdvantages, advantages);

  const Tensor log_ratio = scores.logprobs - old;
  const Tensor policy_ratio =
      bounded_exp(config_.sequence_ratio ? mean_by_sample(log_ratio, samples) : log_ratio);
  auto [token_loss, is_clipped] = config_.surrogate.of(scores.logprobs, policy_ratio, advantages);

  const ImportanceRule& rule = config_.importance;
  const Tensor sampler_gap = old - here(sampler_logprobs_);
  using Level = ImportanceRule::Level;
  Tensor log_weight = sampler_gap;
  if (rule.level == Level::kProduct) log_weight = sum_by_sample(sampler_gap, samples);
  if (rule.level == Level::kMean) log_weight = mean_by_sample(sampler_gap, samples);
  const Tensor unbounded = bounded_exp(log_weight);
  const Tensor bounded = unbounded.clamp(rule.floor, rule.ceiling);
  const Tensor importance = rule.masks && rule.level == Level::kMean ? bounded_exp(sampler_gap) : bounded;
  if (rule.is_used) token_loss = token_loss * importance;

  Tensor is_masked = zeros;
  if (rule.is_used && rule.masks) is_masked = is_masked.masked_fill(bounded != unbounded, 1);
  if (const auto& mask = config_.off_policy_mask) {
    const Tensor fall = (mask->is_against_sampler ? here(sampler_logprobs_) : old) - scores.logprobs.detach();
    is_masked = is_masked.masked_fill(
        (mean_by_sample(fall, samples) > mask->threshold).logical_and(advantages < 0), 1);
  }
  if (!is_masked.is_same(zeros)) token_loss = token_loss * (1 - is_masked);

  const Tensor kl = streams_.contains(stream::kReferenceLogprobs)
                        ? estimate_kl(scores.full_logprobs - stream_or(stream::kReferenceLogprobs, {}),
                                      config_.kl_estimator)
                        : zeros;
  if (config_.kl_coefficient != 0)
    token_loss = token_loss + (config_.kl_coefficient * (config_.weights_kl ? kl * policy_ratio : kl));
  if (config_.entropy_coefficient != 0)
    token_loss = token_loss - (config_.entropy_coefficient * scores.entropy);

  metric_sums_ += at::stack({scores.entropy, kl, is_clipped.to(at::kFloat), importance, sampler_gap.abs(),
                             teacher_kl, is_masked})
                      .detach()
                      .sum(1);
  return (token_loss * here(weights_)).sum();
}

MetricSums PolicyObjective::metric_sums(const Mesh& mesh) const {
  const auto sums = to_vector<double>(mesh.sum_over_replicas(metric_sums_.clone()));
  MetricSums by_name;
  for (size_t i = 0; i < kMetricNames.size(); ++i) by_name[kMetricNames.at(i)] = sums[i];
  if (!config_.off_policy_mask && !config_.importance.masks) by_name.erase("train/masked_ratio");
  return by_name;
}

}  // namespace onefold
