#include "base/stop_signal.h"
#include "commands/commands.h"
#include "commands/options/grpo_options.h"
#include "plan/memory_advice.h"
#include "rl/reward_model_sampler.h"
#include "run/data_loader.h"
#include "run/rank.h"
#include "run/splits.h"
#include "sampling/colocated_sampler.h"
#include "sampling/engine_server.h"
#include "sampling/remote_sampler.h"

namespace onefold {
namespace {

constexpr size_t kProbeTokens = 32;
constexpr int64_t kMostGroupsInReward = 256;

// One rank's run of the command, from the point where the ranks have met. The leader reads the inputs for
// all.
class GrpoRank {
 public:
  GrpoRank(const GrpoOptions& options, const JobRequest& request, RunFolder& folder, RlSources& sources,
           const Rank& rank, Host& host)
      : options_(options), request_(request), folder_(folder), sources_(sources), rank_(rank), host_(host) {}

  Json train() {
    const JobPlan plan =
        plan_job(with_saved_sizes(see_images(), folder_, rank_.line()), rank_.device(), facts());
    Json chosen{{"eval_prompt_data", evaluation_.sources()}};
    if (!options_.steps && !options_.epochs) chosen["num_rollout"] = config_.collection.last_round;
    TrainingRun run(plan, run_config(), rank_.line().with(chosen), folder_, source_, host_);
    const Roles roles = request_.roles();
    if (!plan.engines) {
      ColocatedSampler sampler(
          run.model(), {job(), roles.sampler}, encoder_, rewards_, episodes_, plan.scheduler,
          [&](int64_t done, int64_t all) {
            host_.console.activity(done < all ? formatted("sampling {}/{}", done, all) : "");
          });
      return train_with(run, plan, sampler);
    }
    job().from_leader([&] { return plan.scheduler; });
    report_engines(*plan.engines);
    Publisher publisher(job(), roles, run.model(), probe());
    // At staleness 0 a round of answers is dealt out at once. Episodes would push each other out of the
    // cache.
    const bool deals_at_once = options_.rounds_ahead() == 0 && !config_.collection.rollout.is_multi_turn;
    const auto room = deals_at_once ? std::nullopt : std::optional(plan.scheduler.running_sequences);
    const SampleQueue::Limits limits{room, std::min(options_.reward.workers, kMostGroupsInReward),
                                     in_lockstep()};
    RemoteSampler sampler(
        folder_.world(), publisher,
        job().leads() ? std::make_unique<SampleQueue>(job(), roles, limits, encoder_, rewards_, episodes_)
                      : nullptr);
    return train_with(run, plan, sampler);
  }

  void sample_only() {
    const Roles roles = see_images().roles();
    const Mesh mesh(job().subset(roles.trainer.ranks, roles.sampler.ranks), roles.sampler);
    const Decoder model(source_.spec(), request_.workload.lora, Trainable::kNothing, {mesh},
                        source_.image_stores());
    if (model.lora()) model.parameters().load(source_.weights_for(model));
    const SchedulerLimits limits = job().from_leader([] { return SchedulerLimits(); });
    Publisher publisher(job(), roles, model, probe());
    // A stop is the trainer's to carry out, once it has saved.
    const DeferredStop until_the_end;
    serve_engine(job(), roles, model, publisher, config_.collection.rollout.sampling, limits, in_lockstep(),
                 [&] { folder_.open_log(job().rank()); });
  }

 private:
  const World& job() const { return rank_.world(); }

  // The request, with the towers of all models if any prompt has an image.
  JobRequest see_images() {
    const int64_t largest = std::max(prompts_.source().largest_image, evaluation_.largest_image());
    rank_.see_images(largest, source_, host_);
    if (largest > 0) sources_.check_all_see();
    sources_.for_each_frozen([&](ModelSource& frozen) { rank_.see_images(largest, frozen, host_); });
    return sources_.with_images(request_, largest);
  }

  // Only there is a run the same bit for bit.
  bool in_lockstep() const {
    return config_.collection.rollout.is_multi_turn && options_.rounds_ahead() == 0 &&
           backend().profile().is_host();
  }

  Records<Prompt> read(const std::vector<std::string>& specs, RowUse use) const {
    PromptRules rules = options_.rollout.prompt_rules(source_.spec(), options_.reward, episodes_);
    rules.refuses_weights = !rules.passes_on_columns;
    rules.keeps_messages = sources_.teacher || sources_.reward_model;
    return DataLoader(source_, options_.training.text, encoder_, host_.files, job())
        .prompts(specs, use, rules);
  }

  Rewards build_rewards() const {
    Rewards rewards = options_.reward.build(rank_.line(), host_.files);
    add_own_reward(episodes_, rewards);
    if (const auto& judge = sources_.reward_model) rewards.add_reward_model(judge->fingerprint());
    if (!rewards.empty()) {
      options_.check_group_size(/*has_rewards=*/true);
      return rewards;
    }
    if (!sources_.teacher) {
      refuse(
          "GRPO needs a reward; give the environment a get_reward(), or pass --rm-type or --custom-rm-path");
    }
    for (const auto& [name, is_given] : {std::pair{"dynamic-sampling", options_.dynamic_sampling},
                                         {"overlong-penalty", options_.overlong_penalty != 0},
                                         {"eval-prompt-data", !options_.evaluation.prompt_data.empty()},
                                         {"split-dataset-ratio", options_.evaluation.split_ratio > 0}}) {
      if (is_given) refuse("--{} needs a reward; pass --rm-type or --custom-rm-path, or leave it out", name);
    }
    return rewards;
  }

  // Of a teacher or a reward model. The prompts' messages hold any --system already.
  Encoder encoder_of(const ModelSource& frozen) const {
    TextOptions text = options_.rollout.episodes.text_options(options_.training.text);
    text.system.clear();
    text.apply_chat_template |= frozen.spec().is_reward_model;
    return frozen.make_encoder(text);
  }

  std::optional<TeacherText> read_teacher() const {
    if (prompts_.source().largest_image > 0) sources_.check_all_see();
    if (!sources_.teacher) return std::nullopt;
    return TeacherText(encoder_, encoder_of(*sources_.teacher), prompts_[0],
                       options_.rollout.episodes.kind() != EpisodeKind::kAnswer);
  }

  std::set<TokenId> stop_tokens() const {
    return teacher_text_ ? teacher_text_->stop_tokens() : encoder_.stop_tokens();
  }

  RlConfig loop_config() const {
    RlConfig config =
        options_.loop_config(source_.spec(), stop_tokens(), std::ssize(prompts_), request_.workload.layout);
    config.collection.rollout.sampling.token_texts = token_texts_;
    config.collection.rewards = job().from_leader([&] { return rewards_.names(); });
    config.round.needs_rewards = !config.collection.rewards.empty() && !options_.loss.distills;
    return config;
  }

  DataFacts facts() const {
    int64_t longest = 0;
    int64_t shortest = std::ssize(prompts_[0].tokens);
    prompts_.each([&](const Prompt& prompt) {
      shortest = std::min(shortest, std::ssize(prompt.tokens));
      longest = std::max(longest, std::ssize(prompt.tokens));
    });
    DataFacts facts = options_.facts(source_.spec(), longest, evaluation_.longest_prompt());
    if (const auto& teacher = sources_.teacher;
        teacher && facts.longest_sample > teacher->spec().max_positions) {
      warn("a sample may have {} tokens, and the teacher was made for {}", facts.longest_sample,
           teacher->spec().max_positions);
    }
    if (!facts.shortest_prompt) facts.shortest_prompt = shortest;
    return facts;
  }

  RunConfig run_config() const {
    note("data     {}; {} of {} prompts x {} answers, {} each", counted(std::ssize(prompts_), "prompt"),
         counted(config_.collection.last_round, "round"), options_.rollout.batch_size,
         options_.rollout.answers, counted(config_.steps_per_round, "step"));
    if (!rewards_.empty())
      note("reward   {}; {}", joined(rewards_.names(), ", "),
           label_text(prompts_[0], options_.reward.label_key));
    RunConfig config{
        .optimization =
            options_.training.optimizer.config(request_.workload, options_.steps_for(prompts_.size())),
        .data_fingerprint = fingerprint(prompts_),
        .headline_metric = config_.round.needs_rewards ? "rollout/raw_reward" : "train/teacher_kl",
        .comparable_metrics = evaluation_.metric_names(),
        .needs_reference = config_.algorithm.needs_reference(),
        .stop_tokens = stop_tokens(),
        .temperature = config_.algorithm.loss.temperature,
        .prompts_to_try = DataSpec::parse(options_.rollout.prompt_data.front()).path + "@[:3]"};
    config.comparable_metrics.push_back(config.headline_metric);
    return config;
  }

  // Real text, repeated if need be: on random tokens every probability would be near 0, right or wrong.
  Publisher::Probe probe() const {
    TokenIds text = prompts_[0].tokens;
    std::erase_if(text, is_mark);
    if (text.empty()) text = {0};
    TokenIds tokens(kProbeTokens);
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = text[i % text.size()];
    return {tokens, options_.async.tolerance(backend().dtype())};
  }

  Json reward_inputs() const {
    Json inputs = Json::object();
    const Json sources = rewards_.fingerprints();
    for (const auto& [name, fingerprint] : sources.items()) inputs["the reward " + name] = fingerprint;
    if (sources_.teacher) inputs["the teacher"] = sources_.teacher->fingerprint();
    if (episodes_.environment)
      inputs["the tools or the environment"] = episodes_.environment->describe()["fingerprint"];
    if (!options_.reward.custom.empty() || options_.rollout.episodes.makes_prompts())
      inputs["a column of the prompts"] = columns_fingerprint(prompts_);
    return inputs;
  }

  Json train_with(TrainingRun& run, const JobPlan& plan, Sampler& sampler) {
    const Mesh& mesh = run.model().mesh();
    const bool offloads = plan.workload().offloads_frozen;
    std::optional<Reference> reference;
    if (config_.algorithm.needs_reference() && run.model().lora()) {
      reference.emplace(run.model());
    } else if (config_.algorithm.needs_reference()) {
      reference.emplace(source_.spec(), source_.merged_weights(), mesh, offloads, source_.image_stores());
    }
    std::optional<Teacher> teacher;
    if (auto& its = sources_.teacher; its && teacher_text_)
      teacher.emplace(its->spec(), its->merged_weights(), *teacher_text_, run.model(), options_.loss.distills,
                      offloads);
    std::optional<RewardModelSampler> judged;
    if (auto& its = sources_.reward_model) {
      judged.emplace(sampler, RewardModel{{its->spec(),
                                           its->merged_weights(),
                                           mesh,
                                           offloads,
                                           {source_.image_stores().pixels, std::make_shared<FeatureCache>()}},
                                          encoder_of(*its),
                                          its->pretrained().padding_token(),
                                          options_.reward.model_weight(),
                                          run.limit()});
    }
    RlLoop loop(config_,
                {run, judged ? *judged : sampler, prompts_, evaluation_, reference ? &*reference : nullptr,
                 teacher ? &*teacher : nullptr, options_.reward.label_key,
                 folder_.world().from_leader([&] { return reward_inputs(); })});
    return run.train(loop);
  }

  const GrpoOptions& options_;
  const JobRequest& request_;
  RunFolder& folder_;
  RlSources& sources_;
  ModelSource& source_ = sources_.policy;
  const Rank& rank_;
  Host& host_;
  Encoder encoder_ = source_.make_encoder(options_.rollout.episodes.text_options(options_.training.text),
                                          options_.rollout.longest_text(source_.spec()));
  EpisodeSetup episodes_ = options_.rollout.episodes.setup(encoder_, options_.training.model.model,
                                                           options_.reward, job().leads(), host_.files);
  Rewards rewards_ = job().leads() ? build_rewards() : Rewards();
  Records<Prompt> prompts_ = read(options_.rollout.prompt_data, RowUse::kTraining);
  std::vector<Prompt> held_out_ =
      hold_out(prompts_, options_.evaluation.split_ratio, options_.training.model.seed, &Prompt::index).all();
  std::vector<std::string> token_texts_ = options_.rollout.token_texts(encoder_);
  std::optional<TeacherText> teacher_text_ = read_teacher();
  RlConfig config_ = loop_config();
  Evaluation evaluation_{
      options_.evaluation,
      config_.collection.rollout,
      [this](const std::vector<std::string>& specs) { return read(specs, RowUse::kHeldOut).all(); },
      std::move(held_out_),
      rewards_,
      options_.training.model.seed,
      job()};
};

void train_on_samples(GrpoOptions options, const CommandLine& line, Host& host) {
  RunFolder folder(options.training.output, host);
  options.check_has_a_signal();
  const Ranks ranks = options.async.count_ranks(options.training.device, host.cluster);
  options.take_foreign_batch(line, ranks);
  options.check();
  RlSources sources = options.open_models(host.files, /*with_weights=*/true);
  const ModelSource& source = sources.policy;
  const JobRequest request = options.request(line, sources, ranks);
  check_fits(request, ranks);
  if (hand_over_to_launcher(ranks, source.spec(), line, host.cluster)) return;

  const Rank rank(ranks, source, line.with(options.chosen(request, source)), host, request.workload.frozen);
  const World& world = rank.world();
  if (sources.teacher) check_same_files(world, *sources.teacher);
  if (sources.reward_model) check_same_files(world, *sources.reward_model);
  const bool trains = request.roles().trains(world.rank());
  folder.check_shared(world);
  if (trains) folder.open(world.subset(0, request.workload.layout.ranks));
  GrpoRank own(options, request, folder, sources, rank, host);
  if (trains) {
    const Json summary = own.train();
    if (request.engines) world.from_leader([&] { return Json(summary); });
  } else {
    own.sample_only();
    host.console.emit(world.from_leader([] { return Json(); }), "");
  }
}

}  // namespace

void run_grpo(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<GrpoOptions>(
      {"grpo", "--model runs/sft/final --prompt-data prompts.jsonl --rm-type math --output-dir runs/grpo"},
      arguments, host.files);
  train_on_samples(options, line, host);
}

void run_distill(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<DistillOptions>(
      {"distill", "--model Qwen/Qwen3-0.6B --teacher-model Qwen/Qwen3-4B --prompt-data prompts.jsonl"},
      arguments, host.files);
  train_on_samples(options, line, host);
}

}  // namespace onefold
