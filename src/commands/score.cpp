#include "commands/commands.h"
#include "commands/options/shared_options.h"
#include "commands/row_output.h"
#include "plan/memory_advice.h"
#include "run/data_loader.h"
#include "run/rank.h"
#include "train/scorer.h"

namespace onefold {
namespace {

constexpr int64_t kRowsAtOnce = 256;

struct ScoreOptions {
  void declare(Parser& parser) {
    declare_model(parser, model);
    auto add = parser.section("Data");
    add("dataset", datasets, "Files or folders of rows, as for sft").required().names_a_path();
    add("output", output, "Output file, with one JSON line per row (default: standard output)")
        .names_a_path();
    add("temperature", temperature, "Temperature of the softmax").alias("rollout-temperature").above(0);
    declare_text(parser, text);
    declare_micro_batches(parser, sizes);
    declare_device(parser, device);
  }

  ModelOptions model;
  TextOptions text;
  Sizes sizes;
  DeviceOptions device;
  std::vector<std::string> datasets;
  std::string output;
  double temperature = 1;
};

void score_rows(std::span<Example> examples, const Decoder& model, const MicroBatchLimit& limit,
                double temperature, RowOutput& output) {
  std::vector<Sample> samples;
  for (Example& example : examples) {
    std::ranges::fill(example.is_target, 1);
    if (example.has_target()) samples.push_back(sample_of(example));
  }
  const auto logprobs = samples.empty()
                            ? std::vector<float>()
                            : to_vector<float>(score_samples(model, samples, limit, {temperature}).logprobs);
  if (std::ranges::any_of(logprobs, [](float logprob) { return std::isnan(logprob); })) {
    fail("the model's logits are not finite; check its weights");
  }
  auto next = logprobs.begin();
  for (const Example& example : examples) {
    const auto end = next + std::max<int64_t>(0, example.length() - 1);
    output.write({{"input_ids", plain_ids(example.tokens, example.images)},
                  {"logprobs", std::vector(std::exchange(next, end), end)}});
  }
}

}  // namespace

void run_score(const Arguments& arguments, Host& host) {
  const auto [options, line] =
      parse<ScoreOptions>({"score", "--model runs/sft/final --dataset test.jsonl --output logprobs.jsonl"},
                          arguments, host.files);

  ModelSource source(options.model, host.files);
  const Ranks ranks = Ranks::count(options.device, host.cluster);
  const Workload workload{source.spec(), source.adapter_spec(), ranks.layout_for(source.spec())};
  if (hand_over_to_launcher(ranks, source.spec(), line, host.cluster)) return;
  const Rank rank(ranks, source, line, host);
  const World& world = rank.world();
  check_state_fits({workload, rank.device()});

  const Encoder encoder = source.make_encoder(options.text, source.spec().max_positions);
  const Records<Example> examples =
      DataLoader(source, options.text, encoder, host.files, world).examples(options.datasets, RowUse::kAny);
  int64_t longest = 1;
  examples.each([&](const Example& example) {
    if (example.untokenised_length > 0) {
      refuse("row {} has over {} tokens, and the model's context is {}; shorten or remove it",
             example.row + 1, example.length(), source.spec().max_positions);
    }
    longest = std::max(longest, example.length());
  });
  const int64_t largest_image = examples.source().largest_image;
  rank.see_images(largest_image, source, host);
  const JobPlan plan =
      plan_job(JobRequest{workload, options.sizes}.with_images(source.spec().vision, largest_image),
               rank.device(), {longest, std::clamp<int64_t>(std::ssize(examples), 1, kRowsAtOnce)});
  report(plan.memory);
  const auto model = source.load(source.adapter_spec(), Trainable::kNothing, {world, workload.layout});

  RowOutput output(world.leads() ? options.output : "", options.datasets, host.console);

  const int64_t rows = std::ssize(examples);
  for (int64_t done = 0; done < rows; done += kRowsAtOnce) {
    host.console.progress("row", done, rows, "");
    std::vector<Example> batch;
    for (int64_t i = done; i < std::min(done + kRowsAtOnce, rows); ++i) batch.push_back(examples[i]);
    score_rows(batch, *model, plan.micro_batch, options.temperature, output);
  }
  host.console.progress("row", rows, rows, "");
}

}  // namespace onefold
