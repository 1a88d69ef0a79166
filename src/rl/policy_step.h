#pragma once

#include "rl/round.h"
#include "run/training_run.h"

namespace onefold {

// One optimizer step, whose samples may come in several parts. How many there will be in all is not known
// until the last, so every part is divided by the first one's count, and the sum is corrected at the end.
class PolicyStep {
 public:
  PolicyStep(TrainingRun& run, const PolicyLossConfig& loss) : run_(run), loss_(loss) {}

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
    std::map<std::string, double> sums;
  };

  TrainingRun& run_;
  const PolicyLossConfig& loss_;
  Totals totals_;
};

}  // namespace onefold
