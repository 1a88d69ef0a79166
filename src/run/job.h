#pragma once

#include <optional>
#include <set>

#include "base/interface.h"
#include "checkpoint/checkpoint.h"
#include "report/health.h"
#include "train/optimizer.h"
#include "train/schedule.h"

namespace onefold {

// What each kind of training adds to a TrainingRun. Every rank makes each call but state() and tensors().
class Job : public Interface {
 public:
  // The job's loop. It takes steps for as long as TrainingRun::begin_step() allows.
  virtual void train() = 0;
  virtual Json evaluate() = 0;
  // Once the last step is saved.
  virtual void close() {}

  // What a checkpoint must hold, beyond the step's number, for the job to go on.
  virtual Json state() const { return {}; }
  virtual std::vector<StateTensor> tensors() const { return {}; }
  virtual void restore(const Json& /*state*/, const Checkpoint& /*checkpoint*/) {}
};

struct Optimization {
  AdamWConfig adamw;
  Schedule schedule;
  double balancing_coefficient = 0;
};

// What a run needs to know beyond its JobPlan.
struct RunConfig {
  int64_t total_steps() const { return optimization.schedule.total_steps; }

  Optimization optimization;
  std::string data_fingerprint;
  std::string headline_metric;
  std::vector<std::string> comparable_metrics;  // for --keep-best
  bool needs_reference = false;
  std::set<TokenId> stop_tokens;
  double temperature = 1;      // at which the trained tokens are likely
  std::string prompts_to_try;  // a data spec, for the command that is suggested at the end, if one will do
};

// How far a run has come. It is the same on every rank.
struct RunProgress {
  struct Best {
    int64_t step;
    double value;
  };

  int64_t steps_done = 0;
  bool step_is_open = false;  // the last step is trained, but not yet evaluated and recorded
  int64_t non_finite_streak = 0;
  Json last_metrics;
  std::optional<Best> best;
  HealthRecord health;
};

}  // namespace onefold
