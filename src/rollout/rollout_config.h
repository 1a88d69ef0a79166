#pragma once

#include "rollout/engine.h"

namespace onefold {

// How prompts are answered, in training or in evaluation.
struct RolloutConfig {
  // An answer ends with the model's context.
  int64_t most_tokens_after(int64_t prompt_length) const {
    return std::min(max_new_tokens, context - prompt_length);
  }
  // An environment or an agent may make a row's prompt longer.
  int64_t longest_opening(int64_t row_prompt) const {
    return std::max(row_prompt, std::min(row_prompt + prompt_growth, prompt_limit));
  }
  int64_t longest_sequence(int64_t longest_prompt) const {
    const int64_t opening = longest_opening(longest_prompt);
    return opening + most_tokens_after(opening);
  }

  SamplingConfig sampling;
  int64_t answers = 1;  // per prompt
  int64_t max_new_tokens = 0;
  bool is_evaluation = false;
  int64_t context = std::numeric_limits<int64_t>::max();
  bool is_multi_turn = false;
  int64_t prompt_growth = 0;
  int64_t prompt_limit = 0;
  std::vector<std::string> stop_strings;
};

// `limits`, cut down to what these groups need for no sequence to wait.
SchedulerLimits limits_for(int64_t longest_prompt, int64_t groups, const RolloutConfig& config,
                           SchedulerLimits limits);

}  // namespace onefold
