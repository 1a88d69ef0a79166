#include "commands/support/training_run.h"

#include "base/stop_signal.h"
#include "commands/support/training_state.h"

namespace onefold {
namespace {

constexpr double kSecondsBetweenSaves = 30 * 60;
constexpr int64_t kNonFiniteStepsThatStop = 3;
constexpr size_t kProbeTokens = 16;

Trainable trainable_with(const std::optional<LoraSpec>& lora) {
  return lora ? Trainable::kAdapters : Trainable::kBase;
}

Json device_identity() { return c10::DeviceTypeName(backend().device().type(), /*lower_case=*/true); }

bool is_due(int64_t step, std::optional<int64_t> interval) { return interval && step % *interval == 0; }

std::string status_line(const Json& metrics, const std::string& headline) {
  const Json& value = member(metrics, headline);
  const std::string name = replaced(headline.substr(headline.find('/') + 1), "raw_", "");
  return formatted("{} {}, {:.0f} tokens/s", name,
                   value.is_number() ? formatted("{:.4f}", value.get<double>()) : "-",
                   metrics["perf/tokens_per_s"].get<double>());
}

}  // namespace

TrainingRun::TrainingRun(TrainingOptions& settings, const Options& options, RunFolder& folder,
                         ModelSource& source, RunPlan plan, Host& host)
    : settings_(settings),
      options_(options),
      folder_(folder),
      source_(source),
      plan_(std::move(plan)),
      host_(host),
      lora_(settings.lora.settle(options, source)),
      schedule_(settings.optimizer.settle(plan_.total_steps, lora_.has_value())),
      memory_(source.spec(), lora_, trainable_with(lora_), plan_.needs_reference && !lora_) {
  const std::string& best = settings.output.keep_best;
  if (!best.empty() && std::ranges::count(plan_.comparable_metrics, best) == 0) {
    refuse("--keep-best {} is no metric of this run; use one of {}", best,
           joined(plan_.comparable_metrics, ", "));
  }
  const bool recompute = settings.optimizer.recompute == "full";
  const Activations activations = recompute ? Activations::kRecomputed : Activations::kKept;
  if (!settings.batch.micro_batch_size) reuse_size("max_tokens_per_gpu", settings.batch.max_tokens);
  const MicroBatchLimit limit = settings.batch.settle(memory_, activations);
  const int64_t most_samples =
      std::min(plan_.samples_per_step, limit.samples.value_or(plan_.samples_per_step));
  memory_.add_activations(std::clamp(limit.tokens, plan_.longest_sample, most_samples * plan_.longest_sample),
                          activations);

  model_ = source.load(lora_, trainable_with(lora_));
  base_fingerprint_ = base_fingerprint(model_->parameters());
  trainer_ = std::make_unique<Trainer>(*model_, TrainerConfig{settings.optimizer.adamw, limit, recompute});
  matmul_rate_ = backend().measure_matmul_rate();
}

void TrainingRun::reuse_size(const std::string& option, std::optional<int64_t>& size) const {
  const std::optional<Checkpoint>& checkpoint = folder_.resumed();
  if (size || !checkpoint || checkpoint->state().at("device") != device_identity()) return;
  if (const Json& saved = member(checkpoint->state().at("options"), option); !saved.is_null())
    size = saved.get<int64_t>();
}

void TrainingRun::restore(Job& job, const Checkpoint& checkpoint) {
  const Json& state = checkpoint.state();
  if (state.at("command") != options_.command()) {
    refuse("{} holds a run of {}; choose another --output-dir", folder_.path().string(),
           to_plain_text(state["command"]));
  }
  options_.compare_with_saved(state.at("options"));
  if (state.at("data") != plan_.data_fingerprint) {
    refuse(
        "--resume: the data gives other tokens than when the run started; restore the data and the options "
        "that "
        "shape it, or start a new run in another --output-dir");
  }
  saved_step_ = steps_done_ = state.at("step");
  if (steps_done_ > plan_.total_steps) {
    refuse("--resume: the run is at step {}, beyond the {} asked for; ask for more", steps_done_,
           plan_.total_steps);
  }
  restore_weights(checkpoint, model_->parameters(), lora_ ? ParameterKind::kAdapter : ParameterKind::kBase);
  if ((lora_ || plan_.needs_reference) && state.at("base_weights") != base_fingerprint_) {
    refuse("--resume: --model has other weights than when the run started; pass the same model");
  }
  if (restore_moments(checkpoint, trainer_->optimizer(), model_->parameters().mesh())) {
    trainer_->optimizer().set_updates(state.at("updates"));
  } else {
    warn(
        "the checkpoint was saved with --no-save-optim, so the optimizer starts afresh and the run will not "
        "match an unbroken one");
  }
  non_finite_streak_ = state.at("non_finite_streak");
  last_metrics_ = state.at("metrics");
  step_is_open_ = state.at("step_is_open");
  if (const Json& best = member(state, "best");
      !best.is_null() && best.at("metric") == settings_.output.keep_best) {
    best_ = Best{best.at("step"), best.at("value")};
  }
  job.restore(state.at("job"));
  note("resuming from {}", checkpoint.folder().string());
}

void TrainingRun::train(Job& job) {
  memory_.report();
  if (const auto& checkpoint = folder_.resumed()) restore(job, *checkpoint);
  folder_.begin(options_.values(), steps_done_, steps_done_ - (step_is_open_ ? 1 : 0));
  prune();  // in case the run was killed between saving and pruning
  const int64_t exit_step = settings_.output.exit_step.value_or(0);
  const int64_t last_step =
      exit_step > steps_done_ ? std::min(exit_step, plan_.total_steps) : plan_.total_steps;
  try {
    if (steps_done_ == 0) job.before_first_step();
    host_.progress("step", steps_done_, plan_.total_steps, "");
    if (step_is_open_) close_step(job);
    while (steps_done_ < last_step) {
      throw_if_stop_requested();
      take_step(job);
      close_step(job);
    }
  } catch (const Interrupted&) {
    save_or_fail(job);
    note("stopped after step {}; continue with --resume", steps_done_);
    throw;
  } catch (const RewardFailure&) {
    save_or_fail(job);
    throw;
  }
  save_or_fail(job);

  Json summary{{"output_dir", folder_.path().string()}, {"step", steps_done_}, {"metrics", last_metrics_}};
  if (steps_done_ < plan_.total_steps) {
    host_.emit(summary, formatted("stopped after step {} of {}; continue with --resume", steps_done_,
                                  plan_.total_steps));
    return;
  }
  export_result();
  const std::string final = folder_.path() / "final";
  summary["final"] = final;
  host_.emit(summary,
             formatted("wrote {0}\ntry it: onefold generate --model {1}{0} --prompt-data PROMPTS.jsonl",
                       final, lora_ ? settings_.model.model + " --adapter " : ""));
}

void TrainingRun::take_step(Job& job) {
  const int64_t step = steps_done_ + 1;
  const bool profiled = std::ranges::count(settings_.output.profile_steps, step) > 0;
  if (profiled) host_.start_profile();
  const Stopwatch watch;
  Json metrics{{"step", step}};
  metrics.update(job.step(step));
  steps_done_ = step;
  const double seconds = watch.seconds();
  if (profiled) host_.stop_profile(folder_.path() / "profile" / formatted("step-{:06}.json", step));

  metrics["perf/step_time"] = seconds;
  metrics["perf/tokens_per_s"] = ratio(member_or(metrics, "perf/tokens", 0.0), seconds);
  metrics["perf/peak_memory"] = backend().peak_memory();
  host_.progress("step", step, plan_.total_steps, status_line(metrics, plan_.headline_metric));
  last_metrics_ = metrics;
  step_is_open_ = true;
}

void TrainingRun::close_step(Job& job) {
  if (non_finite_streak_ >= std::min(kNonFiniteStepsThatStop, plan_.total_steps)) {
    folder_.record(last_metrics_);
    fail("the loss or the gradient was not finite in {} running; check the model's weights, or lower --lr",
         counted(non_finite_streak_, "step"));
  }
  const OutputOptions& output = settings_.output;
  if (steps_done_ == plan_.total_steps || is_due(steps_done_, output.eval_interval))
    last_metrics_.update(job.evaluate());
  folder_.record(last_metrics_);
  step_is_open_ = false;

  const bool save_due = output.save_interval ? is_due(steps_done_, output.save_interval)
                                             : since_save_.seconds() >= kSecondsBetweenSaves;
  const std::optional<Best> better = improvement();
  if (non_finite_streak_ > 0 || (!save_due && !better) || !weights_are_sound()) return;
  if (better) best_ = better;
  save(job);
}

Json TrainingRun::optimize(Samples samples, Objective& objective) {
  const int64_t step = steps_done_ + 1;
  const double lr = schedule_.lr_at(step);
  const Stopwatch watch;
  const StepResult result =
      trainer_->step(samples, objective, lr, RandomKey(settings_.model.seed) / "dropout" / step);
  backend().synchronize();
  const double seconds = watch.seconds();
  non_finite_streak_ = result.applied ? 0 : non_finite_streak_ + 1;
  if (result.applied) {
    const auto start = samples.front().tokens.first(std::min(samples.front().tokens.size(), kProbeTokens));
    probe_.assign(start.begin(), start.end());
  } else {
    warn("step {} is skipped: its loss or gradient is not finite", step);
  }
  return {{"train/loss", result.loss},
          {"train/grad_norm", result.gradient_norm},
          {"train/lr", lr},
          {"train/tokens", count_targets(samples)},
          {"train/skipped", !result.applied},
          {"perf/tokens", count_tokens(samples)},
          {"perf/train_time", seconds},
          {"perf/mfu", result.flops / seconds / matmul_rate_}};
}

Json TrainingRun::skip(const std::string& reason) const {
  const int64_t step = steps_done_ + 1;
  warn("step {} is skipped: {}", step, reason);
  return {{"train/loss", 0.0},
          {"train/grad_norm", 0.0},
          {"train/lr", schedule_.lr_at(step)},
          {"train/tokens", 0},
          {"train/skipped", true}};
}

std::optional<TrainingRun::Best> TrainingRun::improvement() const {
  const std::string& name = settings_.output.keep_best;
  if (!member(last_metrics_, name).is_number()) return std::nullopt;
  const double value = last_metrics_[name];
  const bool improved = !best_ || (name.ends_with("loss") ? value < best_->value : value > best_->value);
  return improved ? std::optional(Best{steps_done_, value}) : std::nullopt;
}

// Weights that have diverged may still be finite, so they must also train on tokens that they once could.
bool TrainingRun::weights_are_sound() const {
  for (const Parameter* parameter : model_->parameters().trainable()) {
    if (!parameter->weight.value.isfinite().all().item<bool>()) return false;
  }
  if (probe_.empty()) return non_finite_streak_ == 0;
  return trainer_->has_finite_gradient(probe_);
}

void TrainingRun::save_or_fail(const Job& job) {
  if (saved_step_ == steps_done_) return;
  if (!weights_are_sound()) {
    fail("after step {} the weights or their gradient are not finite, so they were not saved; lower --lr",
         steps_done_);
  }
  save(job);
}

void TrainingRun::save(const Job& job) {
  // A step that was saved while open is closed again on every resume, so it need not be written twice.
  if (saved_step_ != steps_done_) write_state(job);
  saved_step_ = steps_done_;
  since_save_ = {};
  prune();
}

void TrainingRun::write_state(const Job& job) {
  const OutputOptions& output = settings_.output;
  Json state{{"command", options_.command()},
             {"step", steps_done_},
             {"step_is_open", step_is_open_},
             {"base_weights", base_fingerprint_},
             {"updates", trainer_->optimizer().updates()},
             {"non_finite_streak", non_finite_streak_},
             {"options", options_.values()},
             {"device", device_identity()},
             {"data", plan_.data_fingerprint},
             {"metrics", last_metrics_},
             {"carried", source_.carried()},
             {"job", job.state()}};
  if (lora_) state["adapter"] = adapter_config(*lora_, source_.spec(), source_.name());
  if (best_) state["best"] = {{"metric", output.keep_best}, {"step", best_->step}, {"value", best_->value}};

  host_.activity("saving");
  folder_.sync_metrics();
  write_checkpoint(folder_.checkpoints().path_of(steps_done_), model_->parameters().mesh(),
                   state_tensors(trainer_->optimizer(), !output.no_save_optimizer), state,
                   [&](const fs::path& staging) {
                     source_.pretrained().write_side_files(staging / kCheckpointModelFolder, std::nullopt);
                   });
  host_.activity("");
}

void TrainingRun::prune() const {
  folder_.checkpoints().prune(settings_.output.checkpoints_to_keep,
                              best_ ? std::optional(best_->step) : std::nullopt);
}

void TrainingRun::export_result() const {
  if (lora_) source_.export_adapter(*model_, folder_.path() / "final");
  if (!lora_ || settings_.lora.merge)
    source_.export_model(*model_, folder_.path() / (lora_ ? "merged" : "final"));
}

}  // namespace onefold
