#pragma once

#include "commands/support/memory_plan.h"
#include "commands/support/options.h"
#include "train/shares.h"

namespace onefold {

struct BatchOptions {
  void declare(Options& options);
  // Settles `max_tokens` where neither option was given, and adds the passes to the plan.
  MicroBatchLimit settle(MemoryPlan& memory, int64_t longest_sample, int64_t samples_per_step);

  std::optional<int64_t> micro_batch_size;
  std::optional<int64_t> max_tokens;
};

}  // namespace onefold
