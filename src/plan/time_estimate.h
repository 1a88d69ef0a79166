#pragma once

#include "plan/job_plan.h"

namespace onefold {

// One step on examples or pairs, or one round of sampling and training.
struct RoundShape {
  int64_t samples = 0;
  int64_t prompt = 0;  // tokens that are neither sampled nor scored
  int64_t mean_answer = 0;
  int64_t longest_answer = 0;
  int64_t steps = 1;
  int64_t epochs = 1;  // over the samples, in those steps
  int64_t chunks = 1;  // in which the first step gets its samples
  int64_t rounds_ahead = 0;
  double frozen_passes = 0;  // over each sample, in units of a forward pass of the trained model
  bool replays_routes = false;
};

// In seconds, as the trainer spends them. docs/plan.md has the method.
struct TimeEstimate {
  double total() const { return sampling + training + communication + waiting; }

  double sampling = 0;
  double training = 0;
  double communication = 0;
  double waiting = 0;
  double of_engines = 0;  // on ranks of their own, meanwhile
};

TimeEstimate estimate_time(const JobPlan& plan, const RoundShape& round);

// Another layout of the trainer's ranks that fits, or the same without recompute or offload.
struct FasterPlan {
  std::string options;
  double seconds;
};

// The fastest, if it is clearly faster. Other stacks' options make the batch depend on the layout.
std::optional<FasterPlan> faster_plan(const JobPlan& plan, DataFacts data, const RoundShape& round,
                                      const std::function<bool(const Layout&)>& keeps_batch);

}  // namespace onefold
