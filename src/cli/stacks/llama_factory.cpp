#include <array>

#include "cli/translation.h"

namespace onefold {
namespace {

constexpr auto kLlamaFactoryOptions = std::to_array<Entry>({
    renamed("pref-loss", "loss-type").in("dpo"),
    renamed("pref-beta", "beta").in("dpo"),
    renamed("pref-ftx", "rpo-alpha").in("dpo"),
});

void combine_llama_factory(Translation& job) {
  if (job.theirs("pref-loss") == nullptr) return;
  job.imply("beta", "0.1");
  job.imply("simpo-gamma", "0.5");
}

}  // namespace

const Stack& llama_factory_stack() {
  static const Stack kStack{"LLaMA-Factory", kLlamaFactoryOptions, combine_llama_factory};
  return kStack;
}

}  // namespace onefold
