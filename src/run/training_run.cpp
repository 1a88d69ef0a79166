#include "run/training_run.h"

#include "base/stop_signal.h"
#include "model/reshard.h"
#include "plan/memory_advice.h"
#include "report/run_files.h"
#include "report/status_line.h"
#include "rewards/reward_tally.h"

namespace onefold {
namespace {

constexpr double kSecondsBetweenSaves = 30 * 60;
constexpr int64_t kBadStepsThatStop = 3;

bool is_due(int64_t step, std::optional<int64_t> interval) { return interval && step % *interval == 0; }

}  // namespace

TrainingRun::TrainingRun(const JobPlan& plan, RunConfig config, const CommandLine& line, RunFolder& folder,
                         ModelSource& source, Host& host)
    : plan_(plan),
      config_(std::move(config)),
      line_(line.with(as_options(plan.sizes))),
      folder_(folder),
      source_(source),
      host_(host),
      peak_rate_(folder.world().size()),
      judge_(progress_.health, source.spec().vocabulary) {
  const std::string& best = output().keep_best;
  // A resumed run may name one that is no longer given, and is warned at each evaluation.
  const auto& resumed = folder.resumed();
  const bool is_as_before = resumed && resumed->state().at("options").at("keep_best") == best;
  if (!best.empty() && !is_as_before && std::ranges::count(config_.comparable_metrics, best) == 0) {
    refuse("--keep-best {} is no metric of this run; use one of {}", best,
           joined(config_.comparable_metrics, ", "));
  }
  const Workload& workload = plan.workload();
  const Optimization& optimization = config_.optimization;
  model_ = source.load(workload.lora, workload.lora ? Trainable::kAdapters : Trainable::kBase,
                       {world(), workload.layout});
  trainer_ = std::make_unique<Trainer>(
      *model_, TrainerConfig{optimization.adamw, plan.micro_batch, workload.recomputes,
                             optimization.balancing_coefficient});
  if (backend().dtype() != at::kFloat && !resumed) trainer_->optimizer().load(source.weights_for(*model_));
  saver_ = std::make_unique<RunSaver>(
      RunSaver::Parts{line_, config_, folder, source, *model_, trainer_->optimizer()});
}

Json TrainingRun::train(Job& job) {
  job_ = &job;
  report(plan_.memory);
  if (const auto& checkpoint = folder_.resumed()) progress_ = saver_->restore(*checkpoint, job);
  folder_.begin(line_.values, steps_done(), steps_done() - (progress_.step_is_open ? 1 : 0),
                config_.total_steps());
  folder_.warn_if_short_of(plan_.disk_bytes());
  saver_->prune(progress_);  // in case the run was killed between saving and pruning
  const int64_t exit_step = output().exit_step.value_or(0);
  last_step_ = exit_step > steps_done() ? std::min(exit_step, config_.total_steps()) : config_.total_steps();

  const DeferredStop only_together(plan_.request.ranks() > 1);
  try {
    job.train();
  } catch (const Interrupted&) {
    save_or_fail();
    note("stopped after step {}; continue with --resume", steps_done());
    throw;
  } catch (const RewardFailure&) {
    save_or_fail();
    throw;
  }
  save_or_fail();
  job.close();
  Json summary = finish();
  folder_.end(steps_done() < config_.total_steps() ? "stopped" : "finished");
  return summary;
}

bool TrainingRun::profiles(int64_t step) const {
  return world().leads() && std::ranges::count(output().profile_steps, step) > 0;
}

bool TrainingRun::begin_step() {
  if (!std::exchange(has_begun_, true)) {
    if (steps_done() == 0 && !output().skips_first_evaluation) first_evaluation_ = job_->evaluate();
    host_.console.progress("step", steps_done(), config_.total_steps(), "");
  }
  if (progress_.step_is_open) close_step();
  if (steps_done() >= last_step_) return false;
  world().stop_together_if_requested();
  if (profiles(steps_done() + 1)) host_.observer.start_profile();
  since_step_began_ = {};
  return true;
}

void TrainingRun::end_step(const Json& of_job) {
  const int64_t step = ++progress_.steps_done;
  const double seconds = since_step_began_.seconds();
  if (profiles(step))
    host_.observer.stop_profile(folder_.path() / "profile" / formatted("step-{:06}.json", step));

  Json metrics{{"step", step}};
  metrics.update(of_job);
  metrics["perf/step_time"] = seconds;
  metrics["perf/tokens_per_s"] = ratio(member_or(metrics, "perf/tokens", 0.0), seconds);
  metrics["perf/peak_memory"] = world().max(backend().peak_memory());
  if (const auto pixels = model_->image_stores().pixels) {
    const Shape by_rank = world().to_leader(Shape{pixels->count_taken()});
    metrics["perf/encoded_images"] = std::reduce(by_rank.begin(), by_rank.end());
  }
  for (const auto& [name, value] : first_evaluation_.items())
    metrics[std::string(kStartPrefix) + name] = value;
  first_evaluation_.clear();
  judge_step(metrics);
  const std::string status = status_line(metrics, config_.headline_metric);
  host_.console.progress("step", step, config_.total_steps(), status);
  detail("step {}/{}, {}", step, config_.total_steps(), status);
  progress_.last_metrics = metrics;
  progress_.step_is_open = true;
  close_step();
}

void TrainingRun::abandon_step(const Json& of_job) {
  Json metrics{{"step", steps_done() + 1}};
  metrics.update(of_job);
  folder_.record(metrics, /*is_last=*/true);
}

void TrainingRun::close_step() {
  const int64_t step = steps_done();
  const bool is_not_finite =
      progress_.non_finite_streak >= std::min(kBadStepsThatStop, config_.total_steps());
  if (is_not_finite || progress_.health.dead_streak + progress_.non_finite_streak >= kBadStepsThatStop) {
    folder_.record(progress_.last_metrics, /*is_last=*/true);
    stop_diverged(is_not_finite ? formatted("the loss or the gradient was not finite in {} running",
                                            counted(progress_.non_finite_streak, "step"))
                                : formatted("the run has diverged: for {} steps the model has been far worse "
                                            "than a blind guess, or had no usable gradient",
                                            kBadStepsThatStop));
  }
  if (step == config_.total_steps() || is_due(step, output().eval_interval)) {
    progress_.last_metrics.update(job_->evaluate());
    if (output().keep_best.starts_with("eval/") && !progress_.last_metrics.contains(output().keep_best))
      warn("this evaluation gave no {}; choose another metric for --keep-best", output().keep_best);
  }
  folder_.record(progress_.last_metrics,
                 /*is_last=*/step == config_.total_steps() || step == output().exit_step);
  progress_.step_is_open = false;

  const bool save_due = output().save_interval ? is_due(step, output().save_interval)
                                               : world().any(since_save_.seconds() >= kSecondsBetweenSaves);
  const std::optional<RunProgress::Best> better = improvement();
  if (progress_.non_finite_streak > 0 || (!save_due && !better)) return;
  if (const std::string fault = try_saving(better); !fault.empty())
    warn("step {} is not saved: {}", step, fault);
}

void TrainingRun::expect(Samples all) const {
  for (const Sample& sample : trainer_->own_passes(all).samples) model_->expect(sample.images);
}

void TrainingRun::accumulate(Samples all, Objective& objective) {
  accumulate(trainer_->own_passes(all), {count_targets(all), count_tokens(all), all}, objective,
             /*is_last=*/true);
}

void TrainingRun::accumulate(const Passes& own, const PartFacts& all, Objective& objective, bool is_last) {
  const Stopwatch watch;
  trainer_->accumulate(own, objective, RandomKey(source_.options().seed) / "dropout" / (steps_done() + 1),
                       is_last);
  backend().synchronize();
  step_.seconds += watch.seconds();
  step_.targets += all.targets;
  step_.tokens += all.tokens;
  step_.probe.offer(all.probes);
}

Json TrainingRun::apply(double scale) {
  const int64_t step = steps_done() + 1;
  const double lr = config_.optimization.schedule.lr_at(step);
  const StepTotals totals = std::exchange(step_, {});
  finish_saving();
  const Stopwatch watch;
  const StepResult result = trainer_->apply(lr, scale);
  backend().synchronize();
  const double seconds = totals.seconds + watch.seconds();

  progress_.non_finite_streak = result.applied ? 0 : progress_.non_finite_streak + 1;
  if (result.applied) {
    new_probe_ = totals.probe;
  } else {
    warn("step {} is skipped: its loss or gradient is not finite", step);
  }
  Json metrics{{"train/loss", result.loss},
               {"train/grad_norm", result.gradient_norm},
               {"train/lr", lr},
               {"train/tokens", totals.targets},
               {"train/skipped", !result.applied},
               {"perf/tokens", totals.tokens},
               {"perf/train_time", seconds},
               {"perf/flops", result.flops},
               {"perf/mfu", peak_rate_.share_of(result.flops / seconds)}};
  if (config_.optimization.balancing_coefficient != 0) metrics["train/moe_aux_loss"] = result.balancing_loss;
  return metrics;
}

Json TrainingRun::skip(const std::string& reason) const {
  const int64_t step = steps_done() + 1;
  warn("step {} is skipped: {}", step, reason);
  return {{"train/loss", 0.0},
          {"train/grad_norm", 0.0},
          {"train/lr", config_.optimization.schedule.lr_at(step)},
          {"train/tokens", 0},
          {"train/skipped", true}};
}

std::optional<RunProgress::Best> TrainingRun::improvement() const {
  const std::string& name = output().keep_best;
  if (!member(progress_.last_metrics, name).is_number()) return std::nullopt;
  const double value = progress_.last_metrics[name];
  if (!std::isfinite(value)) return std::nullopt;
  const auto& best = progress_.best;
  const bool improved =
      !best || (name.ends_with("loss") || name.ends_with("_kl") ? value < best->value : value > best->value);
  return improved ? std::optional(RunProgress::Best{steps_done(), value}) : std::nullopt;
}

Health TrainingRun::health_of_weights() const {
  const double surprise = probe_.surprise(*model_, limit(), config_.temperature);
  if (model_->spec().is_reward_model) return std::isfinite(surprise) ? Health::kHealthy : Health::kDead;
  return judge_.of_weights(surprise);
}

void TrainingRun::judge_step(Json& metrics) {
  if (member(metrics, "train/skipped") != true) {
    Health health = judge_.of_step(metrics);
    if (HealthJudge::is_too_sure(metrics) && !probe_.empty()) health = std::max(health, health_of_weights());
    // Every rank must come to the same verdict, whatever its rounding.
    health = static_cast<Health>(world().max(static_cast<int64_t>(health)));
    judge_.record(metrics, health);
    if (health == Health::kHealthy || probe_.empty()) probe_ = std::move(new_probe_);
  }
  if (progress_.health.unhealthy_streak == 0) return;
  metrics["train/unhealthy_steps"] = progress_.health.unhealthy_streak;
  metrics["train/healthy_checkpoint"] = progress_.health.healthy_checkpoint;
}

std::string TrainingRun::try_saving(const std::optional<RunProgress::Best>& better) {
  const DeferredStop also_after_a_signal;
  const char* const not_finite = "the weights or their gradient are not finite";
  if (!are_finite(model_->parameters()) || (probe_.empty() && progress_.non_finite_streak > 0))
    return not_finite;
  Health health = progress_.health.unhealthy_streak > 0 ? Health::kSuspect : Health::kHealthy;
  if (!probe_.empty()) {
    const double gradient_norm = probe_.gradient_norm(*trainer_);
    if (!std::isfinite(gradient_norm)) return not_finite;
    health = std::max(health, health_of_weights());
    if (gradient_norm == 0) health = Health::kDead;
  }
  if (world().any(health == Health::kDead || progress_.health.dead_streak > 0))
    return "the weights have diverged";

  int64_t& healthy = progress_.health.healthy_checkpoint;
  if (!world().any(health == Health::kSuspect)) {
    healthy = steps_done();
  } else if (healthy > 0) {
    warn("step {} may have diverged, so the last healthy checkpoint is kept too: {}", steps_done(),
         folder_.checkpoints().path_of(healthy).string());
  }
  if (better) progress_.best = better;
  saver_->start_saving(progress_, *job_);
  since_save_ = {};
  return "";
}

void TrainingRun::stop_diverged(const std::string& cause) {
  finish_saving();
  const int64_t healthy = progress_.health.healthy_checkpoint;
  if (healthy == 0)
    fail("{}; there is no healthy checkpoint, so check the model's weights, or lower --lr", cause);
  fail("{}; the last healthy checkpoint is {}, so remove any later ones, lower --lr and pass --resume", cause,
       folder_.checkpoints().path_of(healthy).string());
}

void TrainingRun::save_or_fail() {
  finish_saving();
  if (saver_->has_saved(steps_done())) return;
  if (const std::string fault = try_saving(); !fault.empty())
    stop_diverged(formatted("after step {} {}, so they were not saved", steps_done(), fault));
  finish_saving();
}

void TrainingRun::finish_saving() {
  host_.console.activity("saving");
  saver_->finish_saving();
  host_.console.activity("");
}

Json TrainingRun::finish() const {
  const int64_t step = steps_done();
  const std::string report = folder_.path() / "report.html";
  Json summary{{"output_dir", folder_.path().string()},
               {"step", step},
               {"metrics", progress_.last_metrics},
               {"report", report}};
  if (step < config_.total_steps()) {
    host_.console.emit(summary, formatted("stopped after step {} of {}; continue with --resume\nreport: {}",
                                          step, config_.total_steps(), report));
    return summary;
  }
  const std::vector<std::string> folders = export_result();
  summary["final"] = folders.front();
  host_.console.emit(summary, formatted("wrote {}\nreport: {}\n{}", joined(folders, " and "), report,
                                        next_command(folders.front())));
  return summary;
}

std::vector<std::string> TrainingRun::export_result() const {
  Export contents = source_.describe(*model_, backend().dtype());
  contents.stop_tokens = config_.stop_tokens;
  contents.base_digest = saver_->base_digest();
  contents.weights = gathered_weights(model_->parameters());
  const auto write = [&](const char* name, bool as_adapter) {
    const fs::path folder = folder_.path() / name;
    as_adapter ? export_adapter(folder, contents) : export_model(folder, contents);
    return folder.string();
  };
  if (!model_->lora()) return {write("final", /*as_adapter=*/false)};
  // Nothing can score with an adapter alone.
  if (model_->spec().is_reward_model)
    return {write("final", /*as_adapter=*/false), write("adapter", /*as_adapter=*/true)};
  if (plan_.request.saving.merges_lora)
    return {write("final", /*as_adapter=*/true), write("merged", /*as_adapter=*/false)};
  if (!source_.pretrained().generation_config_stopping_on(config_.stop_tokens).is_null()) {
    warn(
        "the base model does not stop on the token that ends the trained answers; serve the adapter with the "
        "stop tokens of its {}, or merge it with onefold export",
        kGenerationConfigFile);
  }
  return {write("final", /*as_adapter=*/true)};
}

std::string TrainingRun::next_command(const std::string& final) const {
  if (model_->spec().is_reward_model)
    return "use it: onefold grpo --reward-model " + shell_word(final) + " ...";
  const std::string model =
      (model_->lora() ? shell_word(source_.options().model) + " --adapter " : "") + shell_word(final);
  if (config_.prompts_to_try.empty()) return "try it: onefold chat --model " + model;
  return formatted("try it: onefold generate --model {} --prompt-data {} --rollout-max-response-len 256",
                   model, shell_word(config_.prompts_to_try));
}

}  // namespace onefold
