#pragma once

#include "model/decoder.h"
#include "train/micro_batch.h"
#include "train/objective.h"
#include "train/optimizer.h"

namespace onefold {

struct TrainerConfig {
  AdamWConfig adamw;
  MicroBatchLimit limit;
  bool recompute = false;
};

struct StepResult {
  double loss = 0;
  double gradient_norm = 0;
  bool applied = false;  // false where the loss or the gradient was not finite
  double flops = 0;      // without recompute
};

// The one training step, for SFT and GRPO alike.
class Trainer {
 public:
  Trainer(const Decoder& model, const TrainerConfig& config)
      : model_(model), config_(config), optimizer_(model.parameters(), config.adamw) {}

  // Every sample has a target. A stop signal abandons the step before it changes any weight.
  StepResult step(Samples samples, Objective& objective, double lr, RandomKey dropout_key);

  // Changes no weight.
  bool has_finite_gradient(const TokenIds& tokens) const;

  const MicroBatchLimit& limit() const { return config_.limit; }
  Optimizer& optimizer() { return optimizer_; }

 private:
  Tensor backpropagate(MicroBatch& micro, Objective& objective, int64_t first_target) const;
  double flops_of(const ForwardWork& work, bool with_backward) const;

  const Decoder& model_;
  TrainerConfig config_;
  Optimizer optimizer_;
};

}  // namespace onefold
