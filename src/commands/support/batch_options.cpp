#include "commands/support/batch_options.h"

#include <limits>

namespace onefold {

void BatchOptions::declare(Options& options) {
  options.section("Micro-batches (they do not change the result)");
  options.add("micro-batch-size", micro_batch_size, "The most samples in a forward pass").at_least(1);
  options.add("max-tokens-per-gpu", max_tokens, "The most tokens in a forward pass (default: chosen to fit)")
      .at_least(1);
}

MicroBatchLimit BatchOptions::settle(MemoryPlan& memory, int64_t longest_sample, int64_t samples_per_step) {
  const Layout& layout = memory.workload().layout;
  const int64_t own_samples = ceil_div(samples_per_step, layout.data());
  if (!max_tokens && !micro_batch_size) {
    // A pipeline idles unless it has several micro-batches for each stage.
    const int64_t filling = ceil_div(own_samples * longest_sample, 4 * layout.pipeline);
    max_tokens =
        layout.pipeline > 1 ? std::min(memory.fitting_pass_tokens(), filling) : memory.fitting_pass_tokens();
  }
  const MicroBatchLimit limit{max_tokens.value_or(std::numeric_limits<int64_t>::max()), micro_batch_size};
  const int64_t most_samples = std::min(own_samples, micro_batch_size.value_or(own_samples));
  memory.set_passes(std::clamp(limit.tokens, longest_sample, most_samples * longest_sample), longest_sample);
  return limit;
}

}  // namespace onefold
