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
  double balancing_coefficient = 0;
  int64_t bucket_values = kGradientBucketValues;
};

// The same on every rank.
struct StepResult {
  double loss = 0;            // the objective's
  double balancing_loss = 0;  // before its coefficient
  double gradient_norm = 0;
  bool applied = false;  // false where the loss or the gradient was not finite
  double flops = 0;      // of all ranks, without recompute
};

// The one training step, for any objective and under any layout. Every rank makes each call.
class Trainer {
 public:
  Trainer(const Decoder& model, const TrainerConfig& config)
      : model_(model), config_(config), optimizer_(model.parameters(), config.adamw, config.bucket_values) {}

  // A step is one or more parts, whose losses add up. Every sample has a target. Marking the last part lets
  // the ranks sum gradients during its backward pass.
  void accumulate(const Passes& passes, Objective& objective, RandomKey dropout_key, bool is_last);
  // This replica's, of samples that every rank has.
  Passes own_passes(Samples all) const;
  // Ends the step, with its loss multiplied by `scale`. Only this changes the weights.
  StepResult apply(double lr, double scale = 1);
  // Abandons any step under way, and changes no weight.
  double gradient_norm_on(const TokenIds& tokens);

  const MicroBatchLimit& limit() const { return config_.limit; }
  Optimizer& optimizer() { return optimizer_; }

 private:
  // What this rank's passes have added up to in the step under way.
  struct Totals {
    Tensor loss;
    Tensor balancing_loss;
    double flops = 0;
  };

  struct Part {
    Objective& objective;
    std::optional<RandomKey> dropout_key;
    bool is_last;
  };

  void add_gradient(const Passes& passes, const Part& part);
  void run_passes(const Passes& passes, const Part& part);
  StepResult sum_over_ranks(double scale);
  double flops_of(const ForwardWork& work) const;

  const Decoder& model_;
  TrainerConfig config_;
  Optimizer optimizer_;
  Totals totals_;  // undefined between steps
};

}  // namespace onefold
