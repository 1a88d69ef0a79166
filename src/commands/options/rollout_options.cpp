#include "commands/options/rollout_options.h"

#include "model/layout_rules.h"

namespace onefold {
namespace {

// By an environment or an agent, beyond the row's own prompt.
constexpr int64_t kUsualGrowthOfPrompts = 4096;

}  // namespace

void RolloutOptions::declare(Parser& parser, Sizes& sizes) {
  auto add = parser.section("Sampling");
  add("prompt-data", prompt_data, "Prompt files or folders; add #N for N random rows, or @[a:b] for a slice")
      .required()
      .names_a_path();
  add("input-key", input_key, "The key of a row's prompt (default: detected)");
  add("rollout-batch-size", batch_size, "Prompts per round of sampling").within(1, 1e7).fixed_for_a_run();
  add("n-samples-per-prompt", answers, "Answers per prompt").within(1, 1e6).fixed_for_a_run();
  add("rollout-max-prompt-len", max_prompt_length,
      "Maximum tokens per prompt; longer prompts are dropped and counted (default: the model's context)")
      .at_least(1);
  add("rollout-max-response-len", max_response_length,
      "Maximum tokens per answer, or for all turns and observations of an episode")
      .within(1, 1e8);
  add("rollout-temperature", temperature, "Sampling temperature; 0 is greedy, which training does not allow")
      .at_least(0);
  add("rollout-top-p", top_p, "Sample from the most likely tokens whose probabilities add up to this value")
      .within(1e-9, 1);
  add("rollout-top-k", top_k, "Sample from this many of the most likely tokens; 0 or -1 for all")
      .at_least(-1);
  add("ignore-eos", ignore_eos, "Ignore stop tokens, and always sample up to the length limit");
  add("rollout-stop", stop_strings, "Also end an answer with the token that completes one of these texts");
  declare_engines(parser, sizes);
  episodes.declare(parser);
}

void RolloutOptions::declare_engines(Parser& parser, Sizes& sizes) {
  auto add = parser.section("Sampling");
  add("rollout-max-running", sizes.running_sequences,
      "Maximum answers per decode step (default: 256, if they fit)")
      .at_least(1);
  add("rollout-prefill-tokens", sizes.prefill_tokens, "Maximum prompt tokens per prefill step").at_least(1);
  add("kv-pool-tokens", sizes.pool_tokens, "Maximum tokens in the KV cache (default: as many as fit)")
      .at_least(1);
  add("rollout-num-gpus-per-engine", engine_ranks,
      "Ranks per rollout engine (default: enough for one tensor group and one expert group)")
      .at_least(1);
}

RolloutConfig RolloutOptions::config(const ModelSpec& spec, const std::set<TokenId>& stop_tokens) const {
  if (!stop_strings.empty() && episodes.kind() != EpisodeKind::kAnswer)
    refuse("--rollout-stop is for single answers, and a turn of an episode ends with its end token; drop it");
  if (std::ranges::count(stop_strings, "") > 0) refuse("--rollout-stop has an empty text; leave it out");
  const int64_t growth = max_prompt_length.value_or(kUsualGrowthOfPrompts);
  return {.sampling = {{temperature, top_p, top_k}, ignore_eos ? std::set<TokenId>() : stop_tokens},
          .answers = answers,
          .max_new_tokens = max_response_length,
          .context = spec.max_positions,
          .is_multi_turn = episodes.kind() != EpisodeKind::kAnswer,
          .prompt_growth = episodes.makes_prompts() ? growth : 0,
          .prompt_limit = longest_prompt(spec),
          .stop_strings = stop_strings};
}

std::vector<std::string> RolloutOptions::token_texts(const Encoder& encoder) const {
  if (stop_strings.empty() && episodes.kind() != EpisodeKind::kAgent) return {};
  return encoder.tokenizer().token_texts();
}

PromptRules RolloutOptions::prompt_rules(const ModelSpec& spec, const RewardOptions& reward,
                                         const EpisodeSetup& setup) const {
  return {.input_key = input_key,
          .label_key = reward.label_key,
          .needs_label = reward.has_builtin() || !reward.label_key.empty(),
          .max_length = longest_prompt(spec),
          .passes_on_columns = !reward.custom.empty() || episodes.makes_prompts(),
          .opens_episodes = episodes.kind() != EpisodeKind::kAnswer,
          .needs_prompt = !episodes.makes_prompts(),
          .tools = setup.environment ? setup.environment->describe()["tools"] : Json()};
}

Workload::Sampling RolloutOptions::sampling(const ModelSpec& spec, const Layout& job) const {
  return {.layout = sampler_layout(spec, job, engine_ranks), .answers_per_prompt = answers};
}

}  // namespace onefold
