#include "base/log.h"
#include "base/stopwatch.h"
#include "commands/commands.h"
#include "commands/options/rollout_options.h"
#include "commands/options/shared_options.h"
#include "commands/row_output.h"
#include "plan/memory_advice.h"
#include "report/concerns.h"
#include "rewards/reward_figures.h"
#include "run/data_loader.h"
#include "run/rank.h"
#include "sampling/colocated_sampler.h"
#include "sampling/episode_metrics.h"
#include "sampling/sample_line.h"

namespace onefold {
namespace {

struct GenerateOptions {
  void declare(Parser& parser) {
    declare_model(parser, model);
    rollout.declare(parser, sizes);
    auto add = parser.section("Sampling");
    add("output", output, "Output file, with one JSON line per sample (default: standard output)")
        .names_a_path();
    reward.declare(parser);
    declare_text(parser, text);
    declare_device(parser, device);
  }

  ModelOptions model;
  RolloutOptions rollout{.batch_size = 1024, .answers = 1};
  Sizes sizes;
  RewardOptions reward;
  TextOptions text;
  DeviceOptions device{.samples = true};
  std::string output;
};

}  // namespace

void run_generate(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<GenerateOptions>(
      {"generate",
       "--model runs/sft/final --prompt-data prompts.jsonl --rm-type math --output answers.jsonl"},
      arguments, host.files);

  ModelSource source(options.model, host.files);
  const Ranks ranks = Ranks::count(options.device, host.cluster);
  const Workload::Sampling sampling =
      options.rollout.sampling(source.spec(), ranks.layout_for(source.spec()));
  const Workload workload{
      .spec = source.spec(), .lora = source.adapter_spec(), .layout = sampling.layout, .sampling = sampling};
  if (hand_over_to_launcher(ranks, source.spec(), line, host.cluster)) return;
  const Rank rank(ranks, source, line, host);
  const World& world = rank.world();
  check_state_fits({workload, rank.device()});

  const EpisodeOptions& of_episodes = options.rollout.episodes;
  const Encoder encoder = source.make_encoder(of_episodes.text_options(options.text),
                                              options.rollout.longest_text(source.spec()));
  const EpisodeSetup episodes =
      of_episodes.setup(encoder, options.model.model, options.reward, world.leads(), host.files);
  Rewards rewards = world.leads() ? options.reward.build(rank.line(), host.files) : Rewards();
  add_own_reward(episodes, rewards);
  const std::vector<Prompt> prompts =
      DataLoader(source, options.text, encoder, host.files, world)
          .prompts(options.rollout.prompt_data, RowUse::kAny,
                   options.rollout.prompt_rules(source.spec(), options.reward, episodes))
          .all();
  rank.see_images(largest_image_of(prompts), source, host);
  RolloutConfig config = options.rollout.config(source.spec(), encoder.stop_tokens());
  const std::vector<std::string> token_texts = options.rollout.token_texts(encoder);
  config.sampling.token_texts = token_texts;
  const int64_t batch_size = std::min(options.rollout.batch_size, std::ssize(prompts));
  const JobPlan plan = plan_job(
      JobRequest{workload, options.sizes}.with_images(source.spec().vision, largest_image_of(prompts)),
      rank.device(),
      {.longest_prompt = longest_of(prompts), .prompts_at_once = batch_size, .longest_answers = config});
  report(plan.memory);
  const auto model = source.load(source.adapter_spec(), Trainable::kNothing, {world, sampling.layout});

  RowOutput output(world.leads() ? options.output : "", options.rollout.prompt_data, host.console);

  std::vector<AnswerGroup> groups;
  const int64_t all_answers = std::ssize(prompts) * config.answers;
  ColocatedSampler sampler(*model, model->mesh(), encoder, rewards, episodes, plan.scheduler,
                           [&](int64_t done, int64_t /*of_batch*/) {
                             host.console.progress("sample", (std::ssize(groups) * config.answers) + done,
                                                   all_answers, "");
                           });
  host.console.progress("sample", 0, all_answers, "");
  const Stopwatch watch;
  const std::vector<Draw> draws = draw_each(prompts, RandomKey(options.model.seed) / "generate");
  int64_t tokens = 0;
  RewardTally tally;
  while (groups.size() < draws.size()) {
    const auto batch =
        std::span(draws).subspan(groups.size(), std::min(batch_size, std::ssize(draws) - std::ssize(groups)));
    Rollout rollout = sampler.run(batch, config, /*weight_version=*/0);
    tally.add(rollout.tally());
    for (AnswerGroup& group : rollout.groups) {
      for (const Trajectory& trajectory : group) {
        if (!world.leads()) continue;
        for (const Json& saved : saved_lines(trajectory, prompts[groups.size()], /*is_of_a_run=*/false))
          output.write(saved);
        trajectory.for_each_branch([&](const Trajectory& branch) { tokens += std::ssize(branch.logprobs); });
      }
      groups.push_back(std::move(group));
    }
  }
  note("sampled {} tokens in {:.1f} s: {:.1f} tokens/s", tokens, watch.seconds(),
       ratio(tokens, watch.seconds()));

  if (const Json figures = episode_metrics(groups); !figures.empty()) {
    note(
        "per episode: {:.2f} turns, {:.2f} tool calls, {:.2f} tool errors, {:.2f} forks; {:.0f}% hit a limit",
        number_of(figures, "rollout/turns"), number_of(figures, "rollout/tool_calls"),
        number_of(figures, "rollout/tool_errors"), number_of(figures, "rollout/forks"),
        100 * number_of(figures, "rollout/limit_ratio"));
  }
  if (!world.leads()) return;
  // An agent need not give a reward.
  const bool may_lack_rewards = options.reward.is_empty() && of_episodes.kind() == EpisodeKind::kAgent;
  if (may_lack_rewards && tally.all_failed()) {
    tally.report_failed_episodes();
    return;
  }
  tally.report_failures();
  if (rewards.empty()) return;
  // Standard output stays valid JSON Lines where the samples went there.
  const std::string summary = RewardFigures(groups, rewards.names()).text();
  if (options.output.empty()) {
    note("{}", summary);
  } else {
    host.console.emit({}, summary);
  }
}

}  // namespace onefold
