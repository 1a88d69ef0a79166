#include "train/optimizer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros_like.h>

#include "ops/adamw.h"

namespace onefold {

Optimizer::Optimizer(const Parameters& parameters, const AdamWConfig& config) : config_(config) {
  for (const Parameter* parameter : parameters.trainable()) {
    slots_.push_back({parameter, at::zeros_like(parameter->master), at::zeros_like(parameter->master)});
  }
}

// Row by row: on CPU, one fp32 norm over millions of values is right to three digits only.
double Optimizer::gradient_norm() const {
  Tensors row_norms;
  for (const Slot& slot : slots_) {
    row_norms.push_back(at::linalg_vector_norm(slot.parameter->weight.gradient, 2, -1).flatten());
  }
  return at::cat(row_norms).square_().sum().sqrt_().item<double>();
}

void Optimizer::update(double lr, double gradient_norm) {
  const double scale = config_.clip_norm > 0 ? std::min(1.0, config_.clip_norm / (gradient_norm + 1e-6)) : 1;
  ++updates_;
  for (const bool decays : {true, false}) {
    AdamWTensors tensors;
    for (const Slot& slot : slots_) {
      if ((slot.parameter->shape.size() >= 2) != decays) continue;
      tensors.weights.push_back(slot.parameter->master);
      tensors.gradients.push_back(slot.parameter->weight.gradient);
      tensors.first_moments.push_back(slot.first_moment);
      tensors.second_moments.push_back(slot.second_moment);
    }
    ops::adamw(tensors, {updates_, lr, config_.beta1, config_.beta2, config_.epsilon,
                         decays ? config_.weight_decay : 0, scale});
  }
  for (const Slot& slot : slots_) slot.parameter->publish_master();
}

void Optimizer::clear_gradients() const {
  for (const Slot& slot : slots_) slot.parameter->weight.gradient.zero_();
}

}  // namespace onefold
