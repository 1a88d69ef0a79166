#include "rl/token_advantages.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

namespace onefold {
namespace {

Tensor unwhitened(const Experience& experience, const TokenAdvantageRule& rule) {
  const auto old_minus = [&](const char* other) {
    return to_tensor(experience.stream(stream::kOldFullLogprobs), at::kCPU) -
           to_tensor(experience.stream(other), at::kCPU);
  };
  const int64_t length = std::ssize(experience.trajectory.logprobs);
  Tensor values = at::zeros({length}, at::kDouble);
  if (rule.kl_coefficient != 0)
    values -= rule.kl_coefficient * estimate_kl(old_minus(stream::kReferenceLogprobs), rule.kl_estimator);
  if (rule.discount) {
    const std::span returns(values.data_ptr<double>(), length);
    returns.back() += experience.trajectory.advantage;
    for (int64_t token = length - 2; token >= 0; --token)
      returns[token] += *rule.discount * returns[token + 1];
  } else {
    values += experience.trajectory.advantage;
  }
  if (rule.teacher_coefficient != 0) values -= rule.teacher_coefficient * old_minus(stream::kTeacherLogprobs);
  return values;
}

}  // namespace

void assign_token_advantages(const std::vector<Experience*>& experiences, const TokenAdvantageRule& rule) {
  if (experiences.empty()) return;
  Tensors all;
  for (const Experience* experience : experiences) all.push_back(unwhitened(*experience, rule));
  double mean = 0;
  double deviation = 1;
  if (const Tensor tokens = at::cat(all); rule.whitens && tokens.numel() > 1) {
    mean = tokens.mean().item<double>();
    deviation = std::sqrt(tokens.var().item<double>() + 1e-8);
  }
  for (size_t i = 0; i < all.size(); ++i)
    experiences[i]->streams[stream::kAdvantages] = to_vector<float>((all[i] - mean) / deviation);
}

}  // namespace onefold
