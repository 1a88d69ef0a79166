#pragma once

#include "model/parameter.h"

namespace onefold {

struct AdamWConfig {
  double beta1 = 0.9;
  double beta2 = 0.95;
  double epsilon = 1e-8;
  double weight_decay = 0.1;
  double clip_norm = 1;  // 0 for none
};

// AdamW on fp32 master weights, with clipping by the global norm.
class Optimizer {
 public:
  struct Slot {
    const Parameter* parameter;
    Tensor first_moment;
    Tensor second_moment;
  };

  Optimizer(const Parameters& parameters, const AdamWConfig& config);

  // Waits for the device.
  double gradient_norm() const;
  void update(double lr, double gradient_norm);
  void clear_gradients() const;

  const std::vector<Slot>& slots() const { return slots_; }
  int64_t updates() const { return updates_; }
  void set_updates(int64_t updates) { updates_ = updates; }

 private:
  AdamWConfig config_;
  std::vector<Slot> slots_;
  int64_t updates_ = 0;
};

}  // namespace onefold
