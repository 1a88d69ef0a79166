#include "rl/rl_loop.h"

#include "report/run_files.h"
#include "rl/round_tensors.h"
#include "sampling/sample_line.h"

namespace onefold {

void RlLoop::train() {
  parts_.sampler.publish(version_);
  while (parts_.run.begin_step()) run_round();
}

// Sampling counts as part of the round's first step, which has begun.
void RlLoop::run_round() {
  TrainingRun& run = parts_.run;
  PolicyStep step(run, config_.algorithm, parts_.teacher);
  const bool is_new = !round_;  // a resumed run may be within a round
  double waited = 0;
  // What a frozen tower makes of the round's images serves the sampler and every pass of the trainer.
  const std::shared_ptr<FeatureCache> features = run.model().image_stores().features;
  if (features) features->hold(true);

  if (is_new) {
    auto round = std::make_unique<Round>(config_.round, run.model().mesh(), run.limit());
    std::vector<AnswerGroup> groups;
    for (collector_.start(version_ + 1, next_draw_); !collector_.is_done();) {
      // 1. Sample, and 2. reward. The sampler has each group rewarded as soon as it is whole.
      const Stopwatch watch;
      std::vector<AnswerGroup> chunk = collector_.next_chunk();
      waited += watch.seconds();

      // 3. Advantages, and the log-probs that must be taken before any update.
      const int64_t first = round->size();
      add_to_round(*round, chunk, collector_.is_done(), config_.algorithm,
                   {run.model(), parts_.reference, parts_.teacher},
                   [&](int64_t group) { return collector_.prompt_of(group); });

      // 4. Train. With engines on other ranks, the first step starts while they still sample.
      if (config_.streams)
        step.add(*round, 0, /*is_last=*/round->size() >= config_.round.samples_per_step, first);
      std::ranges::move(chunk, std::back_inserter(groups));
    }
    keep_round(std::move(round), std::move(groups));
  }
  int64_t index = run.steps_done() % config_.steps_per_round;
  const int64_t steps_per_epoch = config_.steps_per_round / config_.round.epochs;
  if (!is_new || !config_.streams) step.add(*round_, index % steps_per_epoch, /*is_last=*/true);
  Json metrics = apply(step, waited);
  while (++index < config_.steps_per_round) {
    run.end_step(metrics);
    if (!run.begin_step()) return;
    step.add(*round_, index % steps_per_epoch, /*is_last=*/true);
    metrics = apply(step, /*seconds_waited=*/0);
  }

  // 5. Publish.
  round_.reset();
  if (features) features->hold(false);
  publish(metrics);
  run.end_step(metrics);
}

// From now on a checkpoint holds the round. Unless it is streamed that is before any training, so a stop in
// its first step does not cost the samples.
void RlLoop::keep_round(std::unique_ptr<Round> round, std::vector<AnswerGroup> groups) {
  constexpr size_t kGroupsSavedByDefault = 4;
  if (!config_.collection.in_order)
    std::ranges::sort(groups, {}, [](const AnswerGroup& group) { return group.front().group; });
  round_ = std::move(round);
  round_->set_metrics(collector_.metrics_of(groups));
  next_draw_ = collector_.next_draw();
  if (!parts_.run.folder().world().leads()) return;

  notes_.add(groups, [&](int64_t group) { return collector_.prompt_of(group); });
  if (!config_.saves_all_rollouts) groups.resize(std::min(groups.size(), kGroupsSavedByDefault));
  std::string lines;
  for (const AnswerGroup& group : groups) {
    const Prompt prompt = collector_.prompt_of(group.front().group);
    for (bool is_first = true; const Trajectory& trajectory : group) {
      for (Json& line : saved_lines(trajectory, prompt, /*is_of_a_run=*/true)) {
        if (std::exchange(is_first, false)) add_thumbnails(prompt.images, line);
        lines += to_text(line) + "\n";
      }
    }
  }
  parts_.run.folder().write_lines(rollouts_file(version_ + 1), lines);
}

void RlLoop::add_thumbnails(const Images& images, Json& line) const {
  for (const Image& image : images)
    line["thumbnails"].push_back(parts_.run.model().image_stores().pixels->thumbnail(image));
}

Json RlLoop::apply(PolicyStep& step, double seconds_waited) {
  Json metrics = step.apply();
  if (std::exchange(has_reward_changed_, false)) metrics["rollout/reward_changed"] = 1;
  metrics.update(round_->metrics());
  metrics["perf/rollout_time"] = parts_.sampler.is_remote() ? 0 : seconds_waited;
  metrics["perf/wait_time_ratio"] =
      ratio(seconds_waited, seconds_waited + member_or(metrics, "perf/train_time", 0.0));
  return metrics;
}

void RlLoop::publish(Json& metrics) {
  ++version_;
  if (!parts_.sampler.is_remote()) return;
  metrics.update({{"sync/version", version_}, {"sync/verified", false}});
  try {
    metrics.update(parts_.sampler.publish(version_));
  } catch (const PublicationFailure&) {
    parts_.run.abandon_step(metrics);
    throw;
  }
  metrics["sync/verified"] = true;
  // The engines then work through any evaluation or save. At staleness 0 that would make a run's bits depend
  // on timing.
  if (config_.collection.rounds_ahead > 0) collector_.start(version_ + 1, next_draw_);
}

Json RlLoop::evaluate() {
  // In mid-round the trainer is ahead of the engines.
  if (round_ && !parts_.evaluation.metric_names().empty()) parts_.sampler.publish(version_);
  const int64_t step = parts_.run.steps_done();
  std::string lines;
  Json metrics = parts_.evaluation.run(
      parts_.sampler, version_, [&](const std::string& set, const AnswerGroup& group, const Prompt& prompt) {
        if (!parts_.run.folder().world().leads()) return;
        for (const Trajectory& answer : group) {
          Json line = evaluation_line(set, answer, prompt);
          if (step == 0 && &answer == &group.front()) add_thumbnails(prompt.images, line);
          lines += to_text(line) + "\n";
        }
      });
  if (!lines.empty()) parts_.run.folder().write_lines(evaluation_file(step), lines);
  return metrics;
}

Json RlLoop::state() const {
  return {{"version", version_},
          {"next_draw", next_draw_},
          {"terms", round_terms()},
          {"reward_inputs", parts_.reward_inputs},
          {"round", round_ ? Json{{"metrics", round_->metrics()}} : Json()}};
}

std::vector<StateTensor> RlLoop::tensors() const {
  return round_ ? round_tensors(round_->experiences()) : std::vector<StateTensor>();
}

void RlLoop::restore(const Json& state, const Checkpoint& checkpoint) {
  version_ = state.at("version");
  next_draw_ = state.at("next_draw");
  if (checkpoint.state().at("step").get<int64_t>() / config_.steps_per_round != version_)
    refuse("--resume: the run's rounds had another number of steps; restore --ppo-epochs");
  // Mending a reward is a good reason to resume, so a change is no fault.
  for (const auto& [name, fingerprint] : member(state, "reward_inputs").items()) {
    if (member(parts_.reward_inputs, name) == fingerprint) continue;
    warn("{} has changed since the checkpoint, so rewards before and after it may not be comparable", name);
    has_reward_changed_ = true;
  }
  if (state.at("round").is_null()) return;
  if (state.at("terms") != round_terms()) {
    refuse(
        "--resume: the run stopped within a round that used {}; restore those options until it "
        "ends, after step {}",
        to_text(state["terms"]), (version_ + 1) * config_.steps_per_round);
  }
  const Mesh& mesh = parts_.run.model().mesh();
  std::vector<Experience> experiences;
  if (mesh.world().leads()) {
    experiences = saved_experiences(checkpoint, state["round"]);
    restore_images(experiences, parts_.prompts);
  }
  round_ = std::make_unique<Round>(config_.round, mesh, parts_.run.limit(), std::move(experiences));
  round_->set_metrics(state["round"].at("metrics"));
}

Json RlLoop::round_terms() const {
  Json terms{{"rollout_temperature", config_.algorithm.loss.temperature},
             {"mask_truncated", config_.round.mask_truncated},
             {"with_kl", parts_.reference != nullptr}};
  if (parts_.teacher != nullptr) terms["with_teacher"] = true;
  if (config_.algorithm.by_token) terms["with_advantages_by_token"] = true;
  return terms;
}

}  // namespace onefold
