#include "rollout/rollout_config.h"

namespace onefold {

SchedulerLimits limits_for(int64_t longest_prompt, int64_t groups, const RolloutConfig& config,
                           SchedulerLimits limits) {
  limits.largest_group = config.answers;
  limits.running_sequences = std::min(limits.running_sequences, groups * config.answers);
  limits.longest_sequence = config.longest_sequence(longest_prompt);
  limits.caches_prefixes = config.is_multi_turn;
  // A spare one, and the last of a cached prompt.
  const int64_t blocks_each =
      ceil_div(limits.held(limits.longest_sequence), limits.block_tokens) + (config.is_multi_turn ? 2 : 1);
  limits.blocks = std::min(limits.blocks, limits.slots() * blocks_each);
  return limits;
}

}  // namespace onefold
