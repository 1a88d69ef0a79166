#pragma once

#include "commands/options/sft_options.h"
#include "run/rank.h"
#include "run/run_folder.h"

namespace onefold {

// A rank of `sft`, `dpo` or `rm`, with its run folder open and its data still to be read.
struct OfflineJob {
  // The model gets its tower if there is any image.
  JobPlan plan(int64_t longest_sample, int64_t samples, int64_t largest_image) const;

  const JobRequest& request;
  int64_t batch_size;
  const Rank& rank;
  RunFolder& folder;
  ModelSource& source;
  Host& host;
};

// Calls `train`, unless this process only launches the ranks. `chosen` has the values of the command's own
// options that were left open.
void run_offline_job(const OfflineOptions& options, const CommandLine& line, const Json& chosen, Host& host,
                     const std::function<void(const OfflineJob&)>& train);

}  // namespace onefold
