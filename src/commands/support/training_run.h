#pragma once

#include "base/stopwatch.h"
#include "commands/support/training_options.h"
#include "train/trainer.h"

namespace onefold {

// What differs between SFT and GRPO.
class Job {
 public:
  Job() = default;
  virtual ~Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // Ends with one call of TrainingRun::optimize or ::skip, and returns the step's metrics.
  virtual Json step(int64_t number) = 0;
  virtual Json evaluate() = 0;
  virtual void before_first_step() {}

  // What a checkpoint must hold, beyond the step's number, for the job to go on.
  virtual Json state() const { return {}; }
  virtual void restore(const Json& /*state*/) {}
};

struct RunPlan {
  int64_t total_steps = 0;
  int64_t longest_sample = 0;  // in tokens
  int64_t samples_per_step = 0;
  std::string data_fingerprint;
  std::string headline_metric;
  std::vector<std::string> comparable_metrics;  // for --keep-best
  bool needs_reference = false;
};

// The loop that SFT and GRPO share: steps, metrics, evaluation, checkpoints, stopping and the final export.
class TrainingRun {
 public:
  // Plans memory, loads the model and restores any checkpoint, but writes nothing.
  TrainingRun(TrainingOptions& settings, const Options& options, RunFolder& folder, ModelSource& source,
              RunPlan plan, Host& host);

  const Decoder& model() const { return *model_; }
  const MicroBatchLimit& limit() const { return trainer_->limit(); }
  MemoryPlan& memory() { return memory_; }
  // Sets a size that was left open to what the resumed run had, if that ran on a like device.
  void reuse_size(const std::string& option, std::optional<int64_t>& size) const;

  void train(Job& job);

  // For Job::step.
  Json optimize(Samples samples, Objective& objective);
  Json skip(const std::string& reason) const;

 private:
  struct Best {
    int64_t step;
    double value;
  };

  void restore(Job& job, const Checkpoint& checkpoint);
  void take_step(Job& job);
  // Evaluates, records and saves, as far as each is due.
  void close_step(Job& job);
  std::optional<Best> improvement() const;
  bool weights_are_sound() const;
  void save_or_fail(const Job& job);
  void save(const Job& job);
  void write_state(const Job& job);
  void prune() const;
  void export_result() const;

  TrainingOptions& settings_;
  const Options& options_;
  RunFolder& folder_;
  ModelSource& source_;
  RunPlan plan_;
  Host& host_;
  std::optional<LoraSpec> lora_;
  Schedule schedule_;
  MemoryPlan memory_;
  std::unique_ptr<Decoder> model_;
  std::unique_ptr<Trainer> trainer_;
  std::string base_fingerprint_;
  double matmul_rate_ = 0;

  int64_t steps_done_ = 0;
  bool step_is_open_ = false;  // the last step is trained, but not yet evaluated and recorded
  int64_t saved_step_ = 0;
  int64_t non_finite_streak_ = 0;
  std::optional<Best> best_;
  Stopwatch since_save_;
  Json last_metrics_;
  TokenIds probe_;  // from the last step that was finite
};

}  // namespace onefold
