#include "train/optimizer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "base/progress.h"
#include "device/backend.h"
#include "device/download.h"
#include "ops/adamw.h"

namespace onefold {
namespace {

bool decays(const Optimizer::Slot& slot) { return slot.portion->parameter->shape.size() >= 2; }

AdamWStep with_decay(AdamWStep step, bool applies) {
  if (!applies) step.weight_decay = 0;
  return step;
}

}  // namespace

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
  const AdamWStep step{updates_, lr, config_.beta1, config_.beta2, config_.epsilon, config_.weight_decay,
                       scale};
  config_.on_host ? update_on_host(step) : update_in_place(step);
}

void Optimizer::update_in_place(const AdamWStep& step) const {
  for (const bool of_matrices : {true, false}) {
    AdamWTensors tensors;
    for (const Slot& slot : slots_) {
      if (decays(slot) != of_matrices) continue;
      tensors.weights.push_back(slot.master);
      tensors.gradients.push_back(slot.portion->gradient);
      tensors.first_moments.push_back(slot.first_moment);
      tensors.second_moments.push_back(slot.second_moment);
    }
    ops::adamw(tensors, with_decay(step, of_matrices));
    mark_progress();
  }
  publish_masters();
}

// A few million values at a time. While the host updates one piece, the next one's gradient arrives and the
// last one's weights leave, both through pinned memory.
void Optimizer::update_on_host(const AdamWStep& step) const {
  Pending earlier = [] {};
  for (const Slot& slot : slots_) {
    for_each_row_range(slot.master.size(0), slot.master[0].numel(), [&](Slice rows) {
      const auto piece = [rows](const Tensor& all) { return all.narrow(0, rows.start, rows.length); };
      const auto gradient = std::make_shared<Download>(piece(slot.portion->gradient));
      std::exchange(earlier, [&step, &slot, piece, gradient] {
        const Tensor master = piece(slot.master);
        ops::adamw({{master}, {gradient->arrived()}, {piece(slot.first_moment)}, {piece(slot.second_moment)}},
                   with_decay(step, decays(slot)));
        const Tensor weight = piece(slot.portion->weight());
        const Tensor staged =
            staging_for(weight.device(), weight.sizes(), weight.scalar_type()).copy_(master);
        weight.copy_(staged.to(weight.options(), /*non_blocking=*/true));
        mark_progress();
      })();
    });
  }
  earlier();
  portions_.share_weights();
}

void Optimizer::publish_masters() const {
  for (const Slot& slot : slots_) {
    if (!slot.master.is_alias_of(slot.portion->parameter->weight.value))
      slot.portion->weight().copy_(slot.master);
  }
  portions_.share_weights();
}

}  // namespace onefold
