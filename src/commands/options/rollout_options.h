#pragma once

#include "commands/options/episode_options.h"
#include "commands/options/reward_options.h"
#include "data/prompts.h"
#include "plan/job_plan.h"

namespace onefold {

struct RolloutOptions {
  void declare(Parser& parser, Sizes& sizes);
  // The part of those that `serve` has too.
  void declare_engines(Parser& parser, Sizes& sizes);
  RolloutConfig config(const ModelSpec& spec, const std::set<TokenId>& stop_tokens) const;
  // For an engine that may have to find stop strings; else none.
  std::vector<std::string> token_texts(const Encoder& encoder) const;
  // It leaves room for one token of an answer.
  int64_t longest_prompt(const ModelSpec& spec) const {
    return std::min(max_prompt_length.value_or(spec.max_positions), spec.max_positions - 1);
  }
  PromptRules prompt_rules(const ModelSpec& spec, const RewardOptions& reward,
                           const EpisodeSetup& setup) const;
  // A longer text is not tokenised.
  int64_t longest_text(const ModelSpec& spec) const {
    return episodes.kind() == EpisodeKind::kAnswer ? longest_prompt(spec) : spec.max_positions;
  }
  // How a job of this layout samples. The sizes are left to plan_job().
  Workload::Sampling sampling(const ModelSpec& spec, const Layout& job) const;

  int64_t batch_size = 0;
  int64_t answers = 0;
  std::vector<std::string> prompt_data;
  std::string input_key;
  std::optional<int64_t> max_prompt_length;
  int64_t max_response_length = 2048;
  double temperature = 1;
  double top_p = 1;
  int64_t top_k = 0;
  bool ignore_eos = false;
  std::vector<std::string> stop_strings;
  std::optional<int64_t> engine_ranks;
  EpisodeOptions episodes;
};

}  // namespace onefold
