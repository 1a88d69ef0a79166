#include "commands/options/grpo_options.h"

#include "model/layout_rules.h"

namespace onefold {

void GrpoOptions::declare(Parser& parser) {
  declare_model(parser, training.model);
  rollout.declare(parser, training.sizes);
  auto add = parser.section("Rounds");
  add("num-rollout", rounds, "Rounds of sampling and training (default: one pass over the prompts)")
      .within(1, 1e9);
  add("global-batch-size", batch_size, "Samples per optimizer step (default: the whole round)")
      .at_least(1)
      .fixed_for_a_run();
  add("shuffle", shuffle, "Shuffle the prompts in every epoch").alias("rollout-shuffle").fixed_for_a_run();
  add("dynamic-sampling", dynamic_sampling, "Replace groups whose rewards are all equal");
  add("dynamic-sampling-tries", dynamic_tries,
      "Maximum batches of prompts that dynamic sampling draws per round")
      .at_least(1);
  add("save-rollouts", save_rollouts, "Save every sample, instead of a few groups per round");
  reward.declare(parser);
  add = parser.section("Rewards");
  add("overlong-penalty", overlong_penalty,
      "Penalty for an answer that reaches the length limit; 1 if you give no value")
      .when_bare("1")
      .at_least(0);
  add("overlong-buffer", overlong_buffer,
      "The penalty starts this many tokens before the limit (default: a fifth of the limit)")
      .at_least(1);
  add("mask-truncated", mask_truncated, "Do not train on answers that were cut off");
  add = parser.section("Loss");
  add("advantage-estimator", estimator, "grpo uses one probability ratio per token, and gspo one per answer")
      .one_of({"grpo", "gspo"});
  add("eps-clip", loss.clip_low, "Clip the probability ratio from below, at 1 minus this value").within(0, 1);
  add("eps-clip-high", loss.clip_high, "Clip the probability ratio from above, at 1 plus this value")
      .at_least(0);
  add("kl-loss-coef", loss.kl_coefficient,
      "Weight of the KL divergence from the starting model; with LoRA, from the base model")
      .at_least(0);
  add("kl-loss-type", kl_type, "Estimator of the KL divergence").one_of({"k1", "k2", "k3", "low_var_kl"});
  add("entropy-coef", loss.entropy_coefficient, "The weight of the entropy bonus");
  add("use-tis", loss.importance_weights,
      "Correct for the gap between sampler and trainer, by truncated importance sampling");
  add("tis-clip", loss.importance_clip, "Maximum importance weight of that correction").above(0);
  add("calculate-per-token-loss", loss.per_token_loss,
      "Give every token the same weight, instead of every answer");
  add("disable-grpo-std-normalization", no_std_normalization,
      "Do not divide advantages by the group's standard deviation");
  add("use-rollout-routing-replay", replays_routes,
      "Train each token with the experts that the sampler chose for it");
  async.declare(parser);
  add = parser.section("Evaluation (options that you leave out have their training values)");
  add("eval-prompt-data", evaluation.prompt_data, "Held-out prompts: [NAME] PATH, for each set").per_host();
  add("n-samples-per-eval-prompt", evaluation.answers, "Answers per prompt, which is the largest k of pass@k")
      .within(1, 1e6);
  add("eval-max-response-len", evaluation.max_response_length, "Maximum tokens per answer").within(1, 1e8);
  add("eval-temperature", evaluation.temperature, "Sampling temperature; 0 is greedy").at_least(0);
  add("eval-top-p", evaluation.top_p, "Like --rollout-top-p").above(0).at_most(1);
  add("skip-eval-before-train", evaluation.skip_before_training, "Do not evaluate the starting model");
  training.declare_rest(parser);
}

void GrpoOptions::check() const {
  if (rollout.answers < 2)
    refuse("--n-samples-per-prompt 1 leaves nothing to compare an answer with; use 2 or more");
  if (rollout.temperature == 0)
    refuse("--rollout-temperature 0 makes a prompt's answers all alike; use a value above 0");
  const int64_t per_step = samples_per_step();
  if (samples_per_round() % per_step != 0) {
    refuse(
        "--global-batch-size {} does not divide a round's {} samples ({} prompts x {}); use a divisor, such "
        "as {} or {}",
        per_step, samples_per_round(), rollout.batch_size, rollout.answers, rollout.answers,
        samples_per_round());
  }
  if (overlong_buffer > rollout.max_response_length) {
    refuse("--overlong-buffer is longer than --rollout-max-response-len {}; shorten it",
           rollout.max_response_length);
  }
  if (training.output.eval_interval && evaluation.prompt_data.empty())
    warn("--eval-interval has no effect without --eval-prompt-data");
}

JobRequest GrpoOptions::request(const CommandLine& line, const ModelSource& source,
                                const Ranks& ranks) const {
  const ModelSpec& spec = source.spec();
  if (line.foreign.batch_size(1, line.is_swift_sft)) {
    refuse(
        "--per_device_train_batch_size and --gradient_accumulation_steps are for sft; give "
        "--rollout-batch-size and --global-batch-size");
  }
  if (replays_routes && spec.experts.count == 0)
    warn("--use-rollout-routing-replay has no effect: the model has no experts");
  if (async.enabled && async.chunks > 1 && !streams(spec)) {
    warn(
        "--num-iters-per-train-update has no effect: --dynamic-sampling and --moe-aux-loss-coeff need a "
        "whole round");
  }
  JobRequest request = training.request(line, source, ranks);
  Workload& workload = request.workload;
  // With LoRA the reference is the same weights without the adapter.
  workload.copies_reference = loss.kl_coefficient != 0 && !workload.lora;
  workload.longest_answer = rollout.max_response_length;
  // An environment may give each episode a prompt of its own.
  workload.answers_per_prompt = rollout.episodes.makes_prompts() ? 1 : rollout.answers;
  if (!async.enabled) {
    workload.sampling = rollout.sampling(spec, workload.layout);
    return request;
  }
  const Layout layout = separate_sampler_layout(spec, workload.layout, ranks.samplers, rollout.engine_ranks);
  request.engines = {.spec = spec,
                     .lora = workload.lora,
                     .layout = layout,
                     .sampling = {{.layout = layout, .answers_per_prompt = rollout.answers}},
                     .is_of_engines = true};
  return request;
}

Json GrpoOptions::chosen(const JobRequest& request, const ModelSource& source) const {
  Json values = training.chosen(request, source);
  values["global_batch_size"] = samples_per_step();
  values["use_rollout_routing_replay"] = replays_routes && source.spec().experts.count > 0;
  return values;
}

DataFacts GrpoOptions::facts(const ModelSpec& spec, int64_t longest_prompt, int64_t longest_held_out) const {
  const RolloutConfig trained = rollout.config(spec, {});
  RolloutConfig longest = evaluation.config(trained);
  longest.answers = std::max(longest.answers, trained.answers);
  longest.max_new_tokens = std::max(longest.max_new_tokens, trained.max_new_tokens);
  return {.longest_sample = trained.longest_sequence(longest_prompt),
          .samples_per_step = samples_per_step(),
          .longest_prompt = std::max(longest_prompt, longest_held_out),
          .prompts_at_once = (1 + rounds_ahead()) * rollout.batch_size,
          .longest_answers = longest,
          .shortest_prompt = rollout.episodes.makes_prompts() ? std::optional<int64_t>(1) : std::nullopt};
}

RlConfig GrpoOptions::loop_config(const ModelSpec& spec, const std::set<TokenId>& stop_tokens,
                                  int64_t prompts, const Layout& trainer) const {
  const int64_t steps_per_round = samples_per_round() / samples_per_step();
  const bool has_other_terms = loss.kl_coefficient != 0 || loss.entropy_coefficient != 0 ||
                               training.optimizer.balancing_for(spec) != 0;
  RlConfig config{
      .collection = {.rollout = rollout.config(spec, stop_tokens),
                     .groups = rollout.batch_size,
                     .seed = training.model.seed,
                     .shuffle = shuffle,
                     .dynamic_tries = dynamic_sampling ? dynamic_tries : 0,
                     .overlong_penalty = overlong_penalty,
                     .overlong_buffer = overlong_buffer.value_or(ceil_div(rollout.max_response_length, 5)),
                     .chunks = std::min(chunks(spec),
                                        most_chunks(rollout.batch_size, rollout.answers, trainer.data())),
                     // Which step a sample falls to must not depend on timing, and at staleness 0 nor must
                     // the rounding.
                     .in_order = !streams(spec) || rounds_ahead() == 0 || steps_per_round > 1,
                     .rounds_ahead = rounds_ahead(),
                     .last_round = rounds.value_or(ceil_div(prompts, rollout.batch_size))},
      .round = {samples_per_step(), mask_truncated, /*advantage_only=*/!has_other_terms},
      .loss = loss,
      .steps_per_round = steps_per_round,
      .divides_by_deviation = !no_std_normalization,
      .streams = streams(spec),
      .saves_all_rollouts = save_rollouts};
  if (config.collection.chunks < std::min(async.chunks.value_or(0), rollout.batch_size) && streams(spec))
    note("chunks   {} per round, so that each has a sample for every replica", config.collection.chunks);
  config.collection.rollout.sampling.records_routes = replays_routes && spec.experts.count > 0;
  const std::map<std::string, KlEstimator> estimators{{"k1", KlEstimator::kK1},
                                                      {"k2", KlEstimator::kK2},
                                                      {"k3", KlEstimator::kK3},
                                                      {"low_var_kl", KlEstimator::kLowVariance}};
  config.loss.kl_estimator = estimators.at(kl_type);
  config.loss.sequence_ratio = estimator == "gspo";
  config.loss.temperature = rollout.temperature;
  return config;
}

}  // namespace onefold
