#include "commands/options/grpo_options.h"

#include "model/layout_rules.h"

namespace onefold {
namespace {

void add_frozen(Workload& workload, const char* role, const ModelSource& source, ModelSpec spec) {
  try {
    check_frozen_layout(spec, workload.layout);
  } catch (const Refusal& error) {
    refuse("{} is sharded as the trainer is, and for it {}", source.options().option, error.what());
  }
  workload.frozen.push_back({role, std::move(spec)});
}

}  // namespace

void RlSources::check_all_see() {
  for_each_frozen([&](const ModelSource& frozen) {
    const ImageRules its = frozen.image_rules();
    if (its.obstacle.empty() && its.token_side == policy.image_rules().token_side) return;
    refuse("the prompts have images, and for {} {}; use one with a vision tower like --model's",
           frozen.options().option,
           its.obstacle.empty() ? "a token has another number of pixels" : its.obstacle);
  });
}

JobRequest RlSources::with_images(const JobRequest& request, int64_t largest_image) const {
  JobRequest seeing = request.with_images(policy.spec().vision, largest_image);
  for (auto& [role, spec] : seeing.workload.frozen) {
    const std::optional<ModelSource>& other = role == "teacher" ? teacher : reward_model;
    spec.vision = (role != "reference" && other ? *other : policy).spec().vision;
  }
  return seeing;
}

void GrpoOptions::declare(Parser& parser) {
  declare_model(parser, training.model);
  rollout.declare(parser, training.sizes);
  auto add = parser.section("Rounds");
  add("num-rollout", rounds, "Rounds of sampling and training (default: one pass over the prompts)")
      .within(1, 1e9);
  add("num-train-epochs", epochs, "Passes over the prompts, in whole rounds, instead of --num-rollout")
      .above(0)
      .at_most(1e6);
  add("train-iters", steps, "Number of optimizer steps, instead of either").within(1, 1e9);
  add("ppo-epochs", epochs_per_round, "Passes of training over each round's samples")
      .within(1, 1000)
      .fixed_for_a_run();
  add("global-batch-size", batch_size, "Samples per optimizer step (default: the whole round)")
      .at_least(1)
      .fixed_for_a_run();
  add("shuffle", shuffle, "Shuffle the prompts in every epoch").alias("rollout-shuffle").fixed_for_a_run();
  if (!loss.distills) {
    add("dynamic-sampling", dynamic_sampling, "Replace groups whose rewards are all equal");
    add("dynamic-sampling-tries", dynamic_tries,
        "Maximum batches of prompts that dynamic sampling draws per round")
        .at_least(1);
  }
  add("save-rollouts", save_rollouts, "Save every sample, instead of a few groups per round");
  add("mask-truncated", mask_truncated, "Do not train on answers that were cut off");
  add("use-rollout-routing-replay", replays_routes,
      "Train each token with the experts that the sampler chose for it");
  add("offload-frozen-models", offloads_frozen,
      "Keep a reference, teacher or reward model in host memory between uses (default: if memory is short)");
  reward.declare(parser);
  reward.declare_model(parser);
  if (loss.distills) {
    loss.declare_distillation(parser);
  } else {
    add = parser.section("Rewards");
    add("overlong-penalty", overlong_penalty,
        "Penalty for an answer that reaches the length limit; 1 if you give no value")
        .when_bare("1")
        .at_least(0);
    add("overlong-buffer", overlong_buffer,
        "The penalty starts this many tokens before the limit (default: a fifth of the limit)")
        .at_least(1);
    loss.declare_policy_loss(parser);
  }
  async.declare(parser);
  add = parser.section("Evaluation (options that you leave out have their training values)");
  add("eval-prompt-data", evaluation.prompt_data, "Held-out prompts: [NAME] PATH, for each set").per_host();
  add("split-dataset-ratio", evaluation.split_ratio,
      "Fraction of --prompt-data to hold out, instead of --eval-prompt-data")
      .at_least(0)
      .below(1);
  add("n-samples-per-eval-prompt", evaluation.answers, "Answers per prompt, which is the largest k of pass@k")
      .within(1, 1e6);
  add("eval-max-response-len", evaluation.max_response_length, "Maximum tokens per answer").within(1, 1e8);
  add("eval-temperature", evaluation.temperature, "Sampling temperature; 0 is greedy").at_least(0);
  add("eval-top-p", evaluation.top_p, "Like --rollout-top-p").above(0).at_most(1);
  training.declare_rest(parser);
}

void GrpoOptions::take_foreign_batch(const CommandLine& line, const Ranks& ranks) {
  Layout layout = ranks.options.layout;
  layout.ranks = ranks.all - ranks.samplers;
  const auto theirs = line.foreign.round_size(std::max<int64_t>(1, layout.data()), rollout.answers);
  if (!theirs) return;
  rollout.batch_size = theirs->per_round / rollout.answers;
  batch_size = theirs->per_step;
}

int64_t GrpoOptions::rounds_for(int64_t prompts) const {
  if (steps) return ceil_div(*steps, steps_per_round());
  if (rounds || !epochs) return rounds.value_or(ceil_div(prompts, rollout.batch_size));
  return std::max<int64_t>(1, share_rounded_up(*epochs, std::max<int64_t>(1, prompts / rollout.batch_size)));
}

void GrpoOptions::check_has_a_signal() const {
  if (reward.is_empty() && !rollout.episodes.makes_prompts() && !loss.has_teacher())
    refuse(
        "GRPO needs a reward; pass --rm-type, --custom-rm-path or --reward-model, or else a --teacher-model");
}

void GrpoOptions::check_group_size(bool has_rewards) const {
  if (rollout.answers < 2 && loss.compares_answers() && has_rewards)
    refuse("--n-samples-per-prompt 1 leaves nothing to compare an answer with; use 2 or more");
}

void GrpoOptions::check() const {
  loss.check();
  check_group_size(!loss.has_teacher() || !reward.is_empty());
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
  if (steps && rounds) warn("--num-rollout has no effect, since --train-iters is set");
  if (evaluation.split_ratio > 0 && !evaluation.prompt_data.empty())
    refuse("--eval-prompt-data and --split-dataset-ratio are alternatives; drop one");
  if (training.output.eval_interval && evaluation.prompt_data.empty() && evaluation.split_ratio == 0)
    warn("--eval-interval has no effect without --eval-prompt-data");
}

RlSources GrpoOptions::open_models(Files& files, bool with_weights) const {
  const auto frozen = [&](const char* option, const std::string& name,
                          Head head) -> std::optional<ModelSource> {
    if (name.empty()) return std::nullopt;
    if (fs::exists(fs::path(name) / kAdapterWeightsFile) && !fs::exists(fs::path(name) / "config.json"))
      refuse("{0} {1} is an adapter; merge it first, with onefold export --model BASE --adapter {1}", option,
             name);
    return ModelSource({.model = name, .hub = training.model.hub, .head = head, .option = option}, files,
                       with_weights);
  };
  return {{training.model, files, with_weights},
          frozen("--teacher-model", loss.teacher, Head::kLogits),
          frozen("--reward-model", reward.model, Head::kScore)};
}

JobRequest GrpoOptions::request(const CommandLine& line, const RlSources& sources, const Ranks& ranks) const {
  const ModelSource& source = sources.policy;
  const ModelSpec& spec = source.spec();
  if (replays_routes && spec.experts.count == 0)
    warn("--use-rollout-routing-replay has no effect: the model has no experts");
  if (async.enabled && async.chunks > 1 && !streams(spec)) {
    warn(
        "--num-iters-per-train-update has no effect: --dynamic-sampling, --moe-aux-loss-coeff and advantages "
        "that depend on other groups or on the KL need a whole round");
  }
  JobRequest request = training.request(line, source, ranks);
  Workload& workload = request.workload;
  // With LoRA the reference is the same weights without the adapter.
  if (algorithm().needs_reference() && !workload.lora) add_frozen(workload, "reference", source, spec);
  if (const auto& teacher = sources.teacher) {
    add_frozen(workload, "teacher", *teacher, teacher_spec(teacher->spec(), spec, loss.distills));
    if (loss.distills) workload.teacher_hidden = teacher->spec().hidden;
  }
  if (const auto& judge = sources.reward_model) add_frozen(workload, "reward model", *judge, judge->spec());
  workload.offloads_frozen = offloads_frozen == true;
  workload.may_offload_frozen = !offloads_frozen;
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
  values["rollout_batch_size"] = rollout.batch_size;
  values["calculate_per_token_loss"] = loss.averages_tokens();
  values["kl_loss_type"] = loss.kl_type_in_use();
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
  const Algorithm chosen = algorithm();
  const bool has_other_terms = chosen.loss.kl_coefficient != 0 || chosen.loss.entropy_coefficient != 0 ||
                               chosen.by_token || loss.has_teacher() ||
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
                     .in_order = !streams(spec) || rounds_ahead() == 0 || steps_per_round() > 1,
                     .rounds_ahead = rounds_ahead(),
                     .last_round = rounds_for(prompts)},
      .round = {.samples_per_step = samples_per_step(),
                .mask_truncated = mask_truncated,
                .advantage_only = !has_other_terms,
                .epochs = epochs_per_round},
      .algorithm = chosen,
      .steps_per_round = steps_per_round(),
      .streams = streams(spec),
      .saves_all_rollouts = save_rollouts};
  if (config.collection.chunks < std::min(async.chunks.value_or(0), rollout.batch_size) && streams(spec))
    detail("chunks   {} per round, so that each has a sample for every replica", config.collection.chunks);
  config.collection.rollout.sampling.records_routes = replays_routes && spec.experts.count > 0;
  return config;
}

}  // namespace onefold
