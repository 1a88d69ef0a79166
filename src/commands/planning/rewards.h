#pragma once

#include "commands/options/grpo_options.h"
#include "commands/planning/findings.h"

namespace onefold {

// Shows the labels' column, and warns if it looks like the wrong one.
void check_labels(const std::vector<Prompt>& prompts, const GrpoOptions& job, const Encoder& encoder,
                  Findings& findings);
// Calls each reward on the first row's label, and on that of a row with other columns.
void check_rewards(const std::vector<Prompt>& prompts, const GrpoOptions& job, const CommandLine& line,
                   const Encoder& encoder, Files& files, Findings& findings);

}  // namespace onefold
