#include "train/weight_probe.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include "device/backend.h"
#include "train/scorer.h"

namespace onefold {

void WeightProbe::offer(Samples samples) {
  const Sample& best = *std::ranges::max_element(samples, {}, &Sample::targets);
  if (!empty() && best.targets() <= sample().targets()) return;
  tokens_.assign(best.tokens.begin(), best.tokens.end());
  is_target_.assign(best.is_target.begin(), best.is_target.end());
  images_.assign(best.images.begin(), best.images.end());
}

double WeightProbe::surprise(const Decoder& model, const MicroBatchLimit& limit, double temperature) const {
  return -score_samples(model, std::vector{sample()}, limit, {temperature}).logprobs.mean().item<double>();
}

double WeightProbe::gradient_norm(Trainer& trainer) const {
  constexpr int64_t kTokens = 16;
  return trainer.gradient_norm_on(
      plain_ids(std::span(tokens_).first(std::min(kTokens, std::ssize(tokens_))), images_));
}

// The extremes show a NaN too, and need no copy of the tensor.
bool are_finite(const Parameters& parameters) {
  Tensors extremes{at::zeros({}, backend().options().dtype(at::kFloat))};
  for (const Parameter* parameter : parameters.trained_here()) {
    const Tensor& value = parameter->weight.value;
    extremes.insert(extremes.end(), {value.max().to(at::kFloat), value.min().to(at::kFloat)});
  }
  return !parameters.mesh().world().any(!std::isfinite(at::stack(extremes).sum().item<double>()));
}

}  // namespace onefold
