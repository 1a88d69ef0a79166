#pragma once

#include "rl/algorithm.h"
#include "run/training_run.h"

namespace onefold {

// One optimizer step, whose samples may come in several parts. How many there will be in all is not known
// until the last, so every part is divided by the first one's count, and the sum is corrected at the end.
class PolicyStep {
 public:
  PolicyStep(TrainingRun& run, const Algorithm& algorithm, const Teacher* teacher)
      : run_(run), algorithm_(algorithm), teacher_(teacher) {}

  // As Round::step.
  void add(const Round& round, int64_t index, bool is_last, int64_t first_sample = 0);
  // Returns the step's metrics, and is then ready for the next.
  Json apply();

 private:
  struct Totals {
    int64_t divisor = 0;
    int64_t count = 0;
    int64_t targets = 0;
    int64_t passed_targets = 0;
    MetricSums sums;
  };

  TrainingRun& run_;
  const Algorithm& algorithm_;
  const Teacher* teacher_;  // or null
  Totals totals_;
};

}  // namespace onefold
