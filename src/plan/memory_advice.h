#pragma once

#include "plan/memory_plan.h"

namespace onefold {

// Those of so many ranks that its models allow, and that divide only long samples among context ranks.
std::vector<Layout> sensible_layouts(const Workload& workload, int64_t ranks);

// The options that turn the given job into the other.
std::string options_for(const Workload& found, const Workload& given);

// The options of the least demanding change with which the job fits its devices, such as
// "--expert-model-parallel-size 8 --optimizer-cpu-offload". It adds ranks only if it must. Empty if none
// fits.
std::string fitting_options(const MemoryPlan& plan);

// Why the job does not fit at its fullest, and what would. Empty if it fits.
std::string memory_problem(const MemoryPlan& plan);

// Refuses a job whose weights and training state alone do not fit.
void check_state_fits(const MemoryPlan& plan);

// "llama, 30 layers, 134.5M parameters, 2.44M trained"
std::string model_text(const MemoryPlan& plan);

// Logs the model, the layouts and the memory. Warns if the longest samples may not fit.
void report(const MemoryPlan& plan);
// The same for engines on ranks of their own.
void report_engines(const MemoryPlan& plan);

}  // namespace onefold
