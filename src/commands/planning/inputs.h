#pragma once

#include "commands/options/grpo_options.h"
#include "commands/options/sft_options.h"
#include "commands/planning/findings.h"

namespace onefold {

// Of the rows that were read. Each is 0 if there were none.
struct SampledRows {
  int64_t longest_prompt = 0;
  int64_t largest_image = 0;
};

// These read the first rows of the data that is here, as the job would, and download nothing.
SampledRows check_rows(const OfflineOptions& job, const ModelSource& source, Files& files,
                       Findings& findings);
// Also calls each reward once.
SampledRows check_prompts(const GrpoOptions& job, const CommandLine& line, const ModelSource& source,
                          Files& files, Findings& findings);

// Warns of a folder that is taken, and of a tracker that is not installed.
void check_output(const OutputOptions& output, Host& host, Findings& findings);

}  // namespace onefold
