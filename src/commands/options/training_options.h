#pragma once

#include "commands/options/shared_options.h"
#include "run/job.h"
#include "run/run_folder.h"

namespace onefold {

struct LoraOptions {
  void declare(Parser& parser);
  // None for full training. With --adapter, the adapter's own shape holds.
  std::optional<LoraSpec> spec(const CommandLine& line, const ModelSource& source) const;

  double dropout = 0;
  std::string train_type = "full";
  int64_t rank = 8;
  double alpha = 32;
  std::vector<std::string> targets{"all-linear"};
  bool merge = false;
};

struct OptimizerOptions {
  void declare(Parser& parser);
  double peak_lr(bool with_lora) const { return lr.value_or(with_lora ? full_lr / 0.1 : full_lr); }
  double balancing_for(const ModelSpec& spec) const {
    return spec.experts.count > 0 ? balancing_coefficient : 0;
  }
  Optimization config(const Workload& workload, int64_t total_steps) const;

  double full_lr = 0;  // the default for all weights; LoRA's is ten times that
  std::string decay;
  AdamWConfig adamw;
  std::optional<double> lr;
  double min_lr = 0;
  double warmup_fraction = 0;
  std::optional<int64_t> warmup_steps;
  bool warms_up_from_zero = false;
  std::string recompute = "auto";
  double balancing_coefficient = 0;
};

// What the training commands have in common.
struct TrainingOptions {
  // All but `model`, which each command declares first.
  void declare_rest(Parser& parser);
  JobRequest request(const CommandLine& line, const ModelSource& source, const Ranks& ranks) const;
  // What `request` has made of the options that were left open, for the saved config.
  Json chosen(const JobRequest& request, const ModelSource& source) const;

  LoraOptions lora;
  OptimizerOptions optimizer;
  OutputOptions output;
  ModelOptions model;
  TextOptions text;
  Sizes sizes;
  DeviceOptions device;
  std::string defaults_of = "auto";
};

}  // namespace onefold
