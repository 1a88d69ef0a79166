#include "commands/commands.h"
#include "commands/grpo_options.h"
#include "commands/support/rank.h"
#include "commands/support/training_run.h"

namespace onefold {
namespace {

constexpr int64_t kGroupsSavedByDefault = 4;
constexpr int64_t kFlatRoundsThatWarn = 3;

// Colocated GRPO: one set of weights samples a round, then trains on it.
class GrpoJob final : public Job {
 public:
  struct Parts {
    TrainingRun& run;
    const RunFolder& folder;
    const RolloutWorker& worker;
    Collector& collector;
    const Evaluation& evaluation;
    const Decoder* reference;  // null without a KL term
  };

  GrpoJob(const GrpoOptions& settings, const Parts& parts) : settings_(settings), parts_(parts) {}

  Json step(int64_t number) override {
    const int64_t index = (number - 1) % settings_.steps_per_round();
    const double rollout_seconds = round_ ? 0 : start_round(version_ + 1);
    const Round::Step step = round_->step(index);

    Json metrics;
    if (step.samples.empty()) {
      metrics = parts_.run.skip("each of its samples was cut off or has no reward");
    } else {
      PolicyObjective objective(step.experiences, settings_.loss);
      metrics = parts_.run.optimize(step.samples, objective);
      metrics.update(objective.metrics(parts_.run.model().mesh()));
    }
    metrics.update(round_->metrics());
    metrics["perf/rollout_time"] = rollout_seconds;
    metrics["perf/wait_time_ratio"] =
        ratio(rollout_seconds, rollout_seconds + member_or(metrics, "perf/train_time", 0.0));

    if (index + 1 == settings_.steps_per_round()) {
      round_.reset();
      ++version_;
    }
    return metrics;
  }

  Json evaluate() override { return parts_.evaluation.run(parts_.worker, version_); }

  void before_first_step() override {
    if (!settings_.evaluation.skip_before_training) evaluate();
  }

  Json state() const override {
    return {{"version", version_},
            {"next_draw", next_draw_},
            {"terms", round_terms()},
            {"round", round_ ? round_->to_json() : Json()}};
  }

  void restore(const Json& state) override {
    version_ = state.at("version");
    next_draw_ = state.at("next_draw");
    if (state.at("round").is_null()) return;
    if (state.at("terms") != round_terms()) {
      refuse(
          "--resume: the run stopped within a round that was measured with {}; restore those options until "
          "it ends, after step {}",
          to_text(state["terms"]), (version_ + 1) * settings_.steps_per_round());
    }
    round_ = std::make_unique<Round>(Round::from_json(state["round"], settings_.round_rules()));
  }

 private:
  // What a round's old and reference log-probs depend on.
  Json round_terms() const {
    return {{"rollout_temperature", settings_.loss.temperature},
            {"mask_truncated", settings_.mask_truncated},
            {"with_kl", parts_.reference != nullptr}};
  }

  // Changes the job's state only once nothing can interrupt it any more. Returns the seconds spent sampling.
  double start_round(int64_t number) {
    const Stopwatch watch;
    Collected collected = parts_.collector.collect(number, next_draw_);
    const double seconds = watch.seconds();
    if (parts_.folder.world().leads()) save_rollouts(number, collected.groups);
    warn_if_flat(collected.metrics);

    std::vector<Trajectory> trajectories;
    for (AnswerGroup& group : collected.groups) std::ranges::move(group, std::back_inserter(trajectories));
    auto round = std::make_unique<Round>(std::move(trajectories), collected.metrics, settings_.round_rules());
    round->measure_old_logprobs(parts_.run.model(), parts_.run.limit(), settings_.loss.temperature);
    if (parts_.reference != nullptr)
      round->measure_reference_logprobs(*parts_.reference, parts_.run.limit(), settings_.loss.temperature);
    round_ = std::move(round);
    next_draw_ = collected.next_draw;
    return seconds;
  }

  void save_rollouts(int64_t round, std::span<const AnswerGroup> groups) const {
    std::string lines;
    for (const AnswerGroup& group : groups.first(
             settings_.save_rollouts ? groups.size() : std::min(std::ssize(groups), kGroupsSavedByDefault))) {
      for (const Trajectory& trajectory : group) {
        Json line = sample_line_with_row(trajectory, parts_.collector.prompt_of(trajectory.group));
        line["advantage"] = trajectory.advantage;
        line["versions"] = trajectory.versions;

        lines += to_text(line) + "\n";
      }
    }
    parts_.folder.write_rollouts(round, lines);
  }

  void warn_if_flat(const Json& metrics) {
    flat_rounds_ = metrics["rollout/zero_std_ratio"] == 1 ? flat_rounds_ + 1 : 0;
    if (flat_rounds_ != kFlatRoundsThatWarn) return;
    warn(
        "for {} rounds every group's rewards were equal, so nothing is learnt (mean reward {:.2f}, {:.0f}% "
        "cut off, "
        "{:.0f}% with no answer found); look at rollouts/",
        flat_rounds_, metrics["rollout/raw_reward"].get<double>(),
        100 * metrics["rollout/truncated_ratio"].get<double>(),
        100 * metrics["rollout/no_answer_ratio"].get<double>());
  }

  const GrpoOptions& settings_;
  Parts parts_;
  int64_t version_ = 0;
  int64_t next_draw_ = 0;
  std::unique_ptr<Round> round_;
  int64_t flat_rounds_ = 0;
};

RunPlan plan_run(GrpoOptions& settings, const std::vector<Prompt>& prompts, const Evaluation& evaluation) {
  const int64_t rounds = settings.rounds.value_or(ceil_div(std::ssize(prompts), settings.rollout.batch_size));
  settings.rounds = rounds;
  note("data     {}; {} of {} prompts x {} answers, {} each", counted(std::ssize(prompts), "prompt"),
       counted(rounds, "round"), settings.rollout.batch_size, settings.rollout.answers,
       counted(settings.steps_per_round(), "step"));
  RunPlan plan{.total_steps = rounds * settings.steps_per_round(),
               .longest_sample = longest_of(prompts) + settings.rollout.max_response_length,
               .samples_per_step = settings.round_rules().samples_per_step,
               .data_fingerprint = fingerprint(prompts),
               .headline_metric = "rollout/raw_reward",
               .comparable_metrics = evaluation.metric_names(),
               .needs_reference = settings.loss.kl_coefficient != 0};
  plan.comparable_metrics.push_back(plan.headline_metric);
  return plan;
}

}  // namespace

void run_grpo(const Arguments& arguments, Host& host) {
  GrpoOptions settings;
  Options options("grpo",
                  "--model runs/sft/final --prompt-data prompts.jsonl --rm-type math --output-dir runs/grpo");
  settings.declare(options);
  options.parse(arguments, host);

  TrainingOptions& training = settings.training;
  RunFolder folder(training.output, host);
  if (settings.reward.is_empty()) refuse("GRPO needs a reward; pass --rm-type or --custom-rm-path");
  settings.check();
  ModelSource source(training.model, host);
  const Workload workload = settings.settle(options, source);
  training.check_fits(workload);

  const Rank rank(training.device, source, options, host);
  const World& world = rank.world();
  folder.open(world);
  const Encoder encoder = source.make_encoder(training.text);
  const Rewards rewards = world.leads() ? settings.reward.build(options, host) : Rewards();
  const PromptRules rules =
      settings.rollout.prompt_rules(source.spec(), training.text, settings.reward, rewards);
  const std::vector<Prompt> prompts = world.from_leader(
      [&] { return encode_prompts(read_rows(settings.rollout.prompt_data), encoder, rules); });
  const CollectorConfig collection = settings.collector_config(encoder);
  const Evaluation evaluation(settings.evaluation, collection.rollout, encoder, rules, training.model.seed,
                              world);

  MemoryPlan memory(workload, rank.device());
  TrainingRun run(training, options, folder, source, memory, plan_run(settings, prompts, evaluation), host);
  run.reuse_size("kv_pool_tokens", settings.rollout.kv_pool_tokens);
  run.reuse_size("rollout_max_running", settings.rollout.max_running);
  const SchedulerLimits limits = settings.rollout.settle(
      memory, std::max(longest_of(prompts), evaluation.longest_prompt()),
      std::ranges::max(collection.rollout, evaluation.config(), {}, &RolloutConfig::max_new_tokens));
  const Mesh samplers(world, settings.rollout.sampling(source.spec(), workload.layout).layout);
  const RolloutWorker worker(run.model(), samplers, encoder, rewards, limits, [&](int64_t done, int64_t all) {
    host.activity(done < all ? formatted("sampling {}/{}", done, all) : "");
  });
  Collector collector(worker, prompts, collection);

  const bool with_kl = settings.loss.kl_coefficient != 0;
  const auto frozen_copy = workload.copies_reference
                               ? source.load(std::nullopt, Trainable::kNothing, run.model().mesh())
                               : nullptr;
  const Decoder& reference = frozen_copy ? *frozen_copy : run.model();
  GrpoJob job(settings, {run, folder, worker, collector, evaluation, with_kl ? &reference : nullptr});
  run.train(job);
}

}  // namespace onefold
