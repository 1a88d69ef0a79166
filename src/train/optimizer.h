#pragma once

#include "device/kernels.h"
#include "train/portions.h"

namespace onefold {

struct AdamWConfig {
  double beta1 = 0.9;
  double beta2 = 0.95;
  double epsilon = 1e-8;
  double weight_decay = 0.1;
  double clip_norm = 1;  // 0 for none
  bool on_host = false;  // both the state and the step
};

// AdamW on fp32 master weights, with clipping by the global norm. A rank has the state of its own portions
// only, so each value of the model is on exactly one rank. Every rank makes each call.
class Optimizer {
 public:
  struct Slot {
    const Portion* portion;
    Tensor master;  // the weight itself, where that is fp32 and on the right device
    Tensor first_moment;
    Tensor second_moment;
  };

  // The masters start from the model's weights.
  Optimizer(const Parameters& parameters, const AdamWConfig& config,
            int64_t bucket_values = kGradientBucketValues);

  // Sets the masters, which keep digits that the model's dtype lacks, and the model's weights with them.
  void load(const WeightSource& source) const;

  // Also of a step that was abandoned.
  void clear_gradients();
  // The backward pass has completed the gradients from this layer on.
  void start_summing(int64_t layer) { portions_.start_sums(layer); }
  // Completes the sums. Waits for the device.
  double gradient_norm();
  // The gradients count `gradient_scale` times, which `gradient_norm` includes.
  void update(double lr, double gradient_norm, double gradient_scale);

  const std::vector<Slot>& slots() const { return slots_; }
  int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

 private:
  void update_in_place(const AdamWStep& step) const;
  void update_on_host(const AdamWStep& step) const;
  void publish_masters() const;

  const Mesh& mesh_;
  AdamWConfig config_;
  Portions portions_;
  std::vector<Slot> slots_;
  int64_t updates_ = 0;
};

}  // namespace onefold
