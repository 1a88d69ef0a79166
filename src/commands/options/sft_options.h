#pragma once

#include "commands/options/training_options.h"
#include "run/sft_data.h"

namespace onefold {

// How rows become samples.
void declare_rows(const Parser::Section& add, DatasetOptions& data, bool of_sft);

// Of a job that trains on a data set, and samples nothing.
struct OfflineOptions {
  void declare_shared(Parser& parser);
  // Other stacks give the batch per rank.
  int64_t samples_per_step(const CommandLine& line, const Layout& layout) const;
  // What a run makes of the options that were left open, for the saved config.
  Json chosen(const JobRequest& request, const ModelSource& source, int64_t samples_per_step) const;
  // `fingerprint` is the data's.
  RunConfig run_config(const Workload& workload, int64_t steps_per_epoch, std::string fingerprint,
                       bool validates) const;

  TrainingOptions training{.lora = {.dropout = 0.05},
                           .optimizer = {.full_lr = 1e-5, .decay = "cosine", .adamw = {.beta2 = 0.95}},
                           .output = {.folder = "runs/sft"}};
  DatasetOptions data;
  bool has_pairs = false;
  bool shuffle = true;
  int64_t batch_size = 16;
  double epochs = 1;
  std::optional<int64_t> steps;
};

struct SftOptions : OfflineOptions {
  void declare(Parser& parser) { declare_shared(parser); }
};

}  // namespace onefold
