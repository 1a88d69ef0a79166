#include "commands/commands.h"
#include "commands/options/sft_options.h"
#include "run/rank.h"
#include "run/sft_loop.h"

namespace onefold {

void run_sft(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<SftOptions>(
      {"sft", "--model Qwen/Qwen3-0.6B --dataset train.jsonl --train-type lora --output-dir runs/sft"},
      arguments, host.files);
  const TrainingOptions& training = options.training;
  RunFolder folder(training.output, host);
  ModelSource source(training.model, host.files);
  const Ranks ranks = Ranks::count(training.device, host.cluster);
  const JobRequest request = training.request(line, source, ranks);
  const int64_t batch_size = options.samples_per_step(line, request.workload.layout);
  check_fits(request, ranks);
  if (hand_over_to_launcher(ranks, source.spec(), line, host.cluster)) return;

  const Rank rank(ranks, source, line.with(options.chosen(request, source, batch_size)), host);
  folder.check_shared(rank.world());
  folder.open(rank.world());
  const SftData data = load_sft_data(options.data, training.text, source, rank.world(), host.files);
  const JobPlan plan = plan_job(with_saved_sizes(request, folder, rank.line()), rank.device(),
                                {data.longest_sample, std::min(batch_size, data.samples())});
  RunConfig config = options.run_config(plan.workload(), ceil_div(data.samples(), batch_size),
                                        formatted("{}/{}", fingerprint(data.training), data.samples()),
                                        data.validation.has_value());
  config.stop_tokens = data.stop_tokens;
  config.prompts_to_try = DataSpec::parse(options.data.datasets.front()).path + "@[:3]";
  TrainingRun run(plan, std::move(config), rank.line(), folder, source, host);
  SftLoop loop(run, data, {data.samples(), options.shuffle, training.model.seed}, batch_size);
  run.train(loop);
}

}  // namespace onefold
