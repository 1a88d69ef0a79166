#include "commands/options/sft_options.h"

#include "base/log.h"
#include "data/examples.h"

namespace onefold {

void declare_rows(const Parser::Section& add, DatasetOptions& data, bool of_sft) {
  add("max-length", data.max_length,
      formatted("Maximum tokens per row; longer rows are dropped and counted (default: {})",
                kDefaultMaxLength))
      .at_least(2);
  if (!of_sft) return;
  add("truncate", data.truncates, "Cut such rows short instead");
  add("split-turns", data.examples.split_turns,
      "Make one sample per assistant turn, so that every turn keeps its reasoning");
  add("trained-tokens", data.examples.trained_tokens,
      R"(The assistant's turns; or all of a row's "completion", and of any other row every token; or every token)")
      .one_of({"assistant", "completion", "all"});
}

void OfflineOptions::declare_shared(Parser& parser) {
  declare_model(parser, training.model);
  auto add = parser.section("Data");
  add("dataset", data.datasets, "Data files or folders; add #N for N random rows, or @[a:b] for a slice")
      .required()
      .names_a_path();
  add("val-dataset", data.validation_sets, "Data for the validation loss").names_a_path();
  add("split-dataset-ratio", data.split_ratio,
      "Fraction of --dataset to use for validation, instead of --val-dataset")
      .at_least(0)
      .below(1);
  declare_rows(add, data, /*of_sft=*/!has_pairs);
  if (!has_pairs)
    add("packing", data.packing, "Pack several rows into one sample, up to --max-length").fixed_for_a_run();
  add("shuffle", shuffle, "Shuffle the rows in every epoch").fixed_for_a_run();
  add("global-batch-size", batch_size, has_pairs ? "Pairs per optimizer step" : "Samples per optimizer step")
      .at_least(1)
      .fixed_for_a_run();
  add("num-train-epochs", epochs, "Number of epochs").above(0).at_most(1e9);
  add("train-iters", steps, "Number of optimizer steps, instead of --num-train-epochs").at_least(1);
  training.declare_rest(parser);
}

int64_t OfflineOptions::samples_per_step(const CommandLine& line, const Layout& layout) const {
  const std::optional<int64_t> theirs = line.foreign.batch_size(layout.data());
  if (!theirs || *theirs == batch_size) return batch_size;
  if (line.was_given("global-batch-size")) {
    refuse("--global-batch-size is {}, and --gradient_accumulation_steps makes it {}; drop one", batch_size,
           *theirs);
  }
  note("batch    {} per step, from the size per rank, the ranks and the accumulation",
       counted(*theirs, "sample"));
  return *theirs;
}

Json OfflineOptions::chosen(const JobRequest& request, const ModelSource& source,
                            int64_t samples_per_step) const {
  Json values = training.chosen(request, source);
  values.update(
      {{"global_batch_size", samples_per_step}, {"max_length", data.max_length.value_or(kDefaultMaxLength)}});
  return values;
}

RunConfig OfflineOptions::run_config(const Workload& workload, int64_t steps_per_epoch,
                                     std::string fingerprint, bool validates) const {
  if (steps && epochs != 1) warn("--num-train-epochs has no effect, since --train-iters is set");
  if (training.output.eval_interval && !validates)
    warn("--eval-interval has no effect without --val-dataset or --split-dataset-ratio");
  const int64_t total = steps.value_or(std::max<int64_t>(1, share_rounded_up(epochs, steps_per_epoch)));
  RunConfig config{.optimization = training.optimizer.config(workload, total),
                   .data_fingerprint = std::move(fingerprint),
                   .headline_metric = "train/loss",
                   .comparable_metrics = {"train/loss"}};
  if (validates) config.comparable_metrics.emplace_back("eval/loss");
  return config;
}

}  // namespace onefold
