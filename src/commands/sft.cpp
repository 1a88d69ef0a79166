#include "commands/commands.h"
#include "commands/offline_job.h"
#include "run/sft_loop.h"

namespace onefold {
namespace {

void train_on_examples(const SftOptions& options, const OfflineJob& job, Host& host) {
  const TrainingOptions& training = options.training;
  const SftData data = load_sft_data(options.data, training.text, job.source, job.rank.world(), host.files);
  const JobPlan plan = job.plan(data.longest_sample, data.samples(), data.largest_image());
  RunConfig config = options.run_config(plan.workload(), ceil_div(data.samples(), job.batch_size),
                                        formatted("{}/{}", fingerprint(data.training), data.samples()),
                                        data.validation.has_value());
  config.stop_tokens = data.stop_tokens;
  config.prompts_to_try = DataSpec::parse(options.data.datasets.front()).path + "@[:3]";
  TrainingRun run(plan, std::move(config), job.rank.line(), job.folder, job.source, host);
  SftLoop loop(run, data, {data.samples(), options.shuffle, training.model.seed}, job.batch_size);
  run.train(loop);
}

}  // namespace

void run_sft(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<SftOptions>(
      {"sft", "--model Qwen/Qwen3-0.6B --dataset train.jsonl --train-type lora --output-dir runs/sft"},
      arguments, host.files);
  run_offline_job(options, line, /*chosen=*/Json::object(), host,
                  [&](const OfflineJob& job) { train_on_examples(options, job, host); });
}

}  // namespace onefold
