#include "train/optimizer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "base/progress.h"
#include "device/backend.h"
#include "ops/adamw.h"

namespace onefold {

Optimizer::Optimizer(const Parameters& parameters, const AdamWConfig& config, int64_t bucket_values)
    : mesh_(parameters.mesh()), config_(config), portions_(parameters, bucket_values) {
  const at::Device device = config.on_host ? at::Device(at::kCPU) : backend().device();
  for (const Portion& portion : portions_.all()) {
    if (portion.region.size() == 0) continue;
    const Tensor master =
        portion.weight().to(device, at::kFloat, /*non_blocking=*/false, /*copy=*/config.on_host).contiguous();
    slots_.push_back({&portion, master, at::zeros_like(master), at::zeros_like(master)});
  }
}

void Optimizer::load(const WeightSource& source) const {
  for (const Slot& slot : slots_)
    fill_from(source, *slot.portion->parameter, slot.portion->region, slot.master);
  publish_masters();
}

void Optimizer::clear_gradients() {
  portions_.drop_sums();
  for (const Portion& portion : portions_.all()) portion.parameter->weight.gradient.zero_();
}

// Row by row: on CPU, one fp32 norm over millions of values is right to three digits only.
double Optimizer::gradient_norm() {
  portions_.finish_sums();
  Tensors row_norms{at::zeros({1}, backend().options().dtype(at::kFloat))};
  for (const Slot& slot : slots_)
    row_norms.push_back(at::linalg_vector_norm(slot.portion->gradient, 2, -1).flatten());
  return mesh_.all().sum(at::cat(row_norms).square_().sum()).sqrt_().item<double>();
}

void Optimizer::update(double lr, double gradient_norm, double gradient_scale) {
  const double clipping =
      config_.clip_norm > 0 ? std::min(1.0, config_.clip_norm / (gradient_norm + 1e-6)) : 1;
  const double scale = gradient_scale * clipping;
  ++updates_;
  for (const bool decays : {true, false}) {
    const AdamWStep step{
        updates_, lr, config_.beta1, config_.beta2, config_.epsilon, decays ? config_.weight_decay : 0,
        scale};
    AdamWTensors tensors;
    for (const Slot& slot : slots_) {
      if ((slot.portion->parameter->shape.size() >= 2) != decays) continue;
      tensors.weights.push_back(slot.master);
      tensors.gradients.push_back(slot.portion->gradient.to(slot.master.device()));
      tensors.first_moments.push_back(slot.first_moment);
      tensors.second_moments.push_back(slot.second_moment);
      // So that the host holds one gradient at a time.
      if (config_.on_host) ops::adamw(std::exchange(tensors, {}), step);
      mark_progress();
    }
    ops::adamw(tensors, step);
  }
  publish_masters();
}

void Optimizer::publish_masters() const {
  for (const Slot& slot : slots_) {
    if (!slot.master.is_alias_of(slot.portion->parameter->weight.value))
      slot.portion->weight().copy_(slot.master);
  }
  portions_.share_weights();
}

}  // namespace onefold
