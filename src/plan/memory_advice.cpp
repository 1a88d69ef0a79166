#include "plan/memory_advice.h"

#include "base/error.h"
#include "base/log.h"
#include "base/numbers.h"
#include "model/layout_rules.h"

namespace onefold {
namespace {

constexpr int64_t kMostRanksToTry = 1024;
// Devices that share a host, beyond which a tensor group is slow.
constexpr int64_t kUsualRanksPerHost = 8;

bool suits_frozen_models(const Workload& workload, const Layout& layout) {
  try {
    for (const Workload::Frozen& model : workload.frozen) check_frozen_layout(model.spec, layout);
    return true;
  } catch (const Refusal&) {
    return false;
  }
}

// With the smallest micro-batches and KV pool that work.
Workload frugal(Workload workload, const Layout& layout) {
  workload.layout = layout;
  workload.pass_tokens = workload.longest_sample;
  if (workload.sampling) {
    workload.sampling->layout = sampler_layout(workload.spec, layout, std::nullopt);
    workload.sampling->sequences = workload.sampling->answers_per_prompt;
    workload.sampling->pool_tokens = workload.sampling->longest_sequence;
  }
  return workload;
}

// The present one first, then those that cost the least communication and idle time.
std::vector<Layout> layouts_to_try(const Workload& workload, int64_t ranks) {
  std::vector<Layout> layouts = sensible_layouts(workload, ranks);
  std::erase_if(layouts, [&](const Layout& layout) {
    return layout.tensor > kUsualRanksPerHost || (layout.pipeline > 1 && !workload.trains);
  });
  std::ranges::stable_sort(layouts, {}, [](const Layout& layout) {
    return std::tuple(layout.token_ranks() * layout.pipeline, layout.pipeline, layout.tensor, layout.expert);
  });
  if (ranks == workload.layout.ranks) layouts.insert(layouts.begin(), workload.layout);
  return layouts;
}

std::optional<Workload> fitting_on(int64_t ranks, const MemoryPlan& plan) {
  const Workload& given = plan.workload();
  // Offloading costs more time than recomputing.
  for (const auto& [recomputes, offloads] : {std::pair{false, false}, {true, false}, {true, true}}) {
    if (recomputes && !given.trains) break;
    for (const Layout& layout : layouts_to_try(given, ranks)) {
      Workload candidate = frugal(given, layout);
      candidate.recomputes = given.recomputes || recomputes;
      candidate.offloads_optimizer = given.offloads_optimizer || offloads;
      candidate.offloads_frozen |= given.may_offload_frozen && !plan.device().is_host();
      // The margin leaves room for more than the frugal sizes.
      if (MemoryPlan(candidate, plan.device()).usage().peak() <= plan.device().memory / 100 * 85)
        return candidate;
    }
  }
  return std::nullopt;
}

std::string remedy(const MemoryPlan& plan) {
  if (plan.workload().is_of_engines)
    return "the rollout engines do not fit, so raise --rollout-num-gpus-per-engine, or lower "
           "--kv-pool-tokens";
  const std::string options = fitting_options(plan);
  if (!options.empty()) return "it fits with " + options;
  const Workload& workload = plan.workload();
  return formatted("no layout fits, so use {}shorter sequences or a smaller model",
                   workload.trains && !workload.lora ? "--train-type lora, " : "");
}

void report_memory(const MemoryPlan& plan) {
  const MemoryPlan::Usage usage = plan.usage();
  std::vector<std::string> parts;
  for (const Purposes* purposes : {&usage.held, &usage.passes, &usage.sampling, &usage.scoring}) {
    for (const auto& [purpose, bytes] : *purposes) parts.push_back(purpose + " " + byte_size(bytes));
  }
  note("memory   at most {} of {}", byte_size(usage.peak()), byte_size(plan.device().memory));
  detail("memory   {}", joined(parts, ", "));
  if (const std::string problem = memory_problem(plan); !problem.empty())
    warn("with its longest samples {}", problem);
}

}  // namespace

std::vector<Layout> sensible_layouts(const Workload& workload, int64_t ranks) {
  // With fewer, a context rank's products are too small for a device.
  constexpr int64_t kLeastTokensOfARank = 1024;
  std::vector<Layout> layouts = possible_layouts(workload.spec, ranks);
  std::erase_if(layouts, [&](const Layout& layout) {
    return (layout.context > 1 && workload.longest_sample < layout.context * kLeastTokensOfARank) ||
           !suits_frozen_models(workload, layout);
  });
  return layouts;
}

std::string options_for(const Workload& found, const Workload& given) {
  std::vector<std::string> options;
  const Layout& layout = found.layout;
  if (layout.ranks != given.layout.ranks) {
    const int64_t ranks = layout.ranks + given.engine_ranks;
    const int64_t per_host = std::gcd(ranks, kUsualRanksPerHost);
    options.push_back(formatted("--nnodes {} --nproc-per-node {}", ranks / per_host, per_host));
    if (given.engine_ranks > 0) options.push_back(formatted("--rollout-num-gpus {}", given.engine_ranks));
  }
  if (layout != given.layout) {
    options.push_back(formatted("--tensor-model-parallel-size {} --pipeline-model-parallel-size {}",
                                layout.tensor, layout.pipeline));
    if (layout.context != given.layout.context)
      options.push_back(formatted("--context-parallel-size {}", layout.context));
    if (given.layout.first_stage_layers + given.layout.last_stage_layers > 0) {
      options.emplace_back("--decoder-first-pipeline-num-layers 0 --decoder-last-pipeline-num-layers 0");
    }
    if (found.spec.experts.count > 0)
      options.push_back(formatted("--expert-model-parallel-size {}", layout.expert));
  }
  if (found.sampling && given.sampling && found.sampling->layout != given.sampling->layout) {
    options.push_back(formatted("--rollout-num-gpus-per-engine {}", layout.engine_ranks()));
  }
  if (found.recomputes != given.recomputes)
    options.emplace_back(found.recomputes ? "--recompute-granularity full" : "--recompute-granularity none");
  if (found.offloads_optimizer != given.offloads_optimizer)
    options.emplace_back(found.offloads_optimizer ? "--optimizer-cpu-offload"
                                                  : "--optimizer-cpu-offload false");
  if (found.pass_tokens < given.pass_tokens)
    options.push_back(formatted("--max-tokens-per-gpu {}", found.pass_tokens));
  if (found.sampling && given.sampling && given.sampling->is_sized_by_hand) {
    options.push_back(formatted("--kv-pool-tokens {} --rollout-max-running {}", found.sampling->pool_tokens,
                                found.sampling->sequences));
  }
  return joined(options, " ");
}

std::string fitting_options(const MemoryPlan& plan) {
  // More ranks on a host bring no more of its memory.
  const int64_t given_ranks = plan.workload().layout.ranks;
  const int64_t most_ranks = plan.device().is_host() ? given_ranks : std::max(given_ranks, kMostRanksToTry);
  for (int64_t ranks = given_ranks; ranks <= most_ranks; ranks *= 2) {
    if (const auto found = fitting_on(ranks, plan)) return options_for(*found, plan.workload());
  }
  return "";
}

std::string memory_problem(const MemoryPlan& plan) {
  const int64_t peak = plan.usage().peak();
  if (peak <= plan.device().memory) return "";
  return formatted("the job needs up to {} per device, but each device has {}; {}", byte_size(peak),
                   byte_size(plan.device().memory), remedy(plan));
}

void check_state_fits(const MemoryPlan& plan) {
  const int64_t held =
      total_of(plan.usage().held) + std::max(plan.resharded_bytes(), total_of(plan.usage().scoring));
  if (held <= plan.device().memory) return;
  refuse("the weights{} need {} per device, but each device has {}; {}",
         plan.workload().trains ? " and their training state" : "", byte_size(held),
         byte_size(plan.device().memory), remedy(plan));
}

std::string model_text(const MemoryPlan& plan) {
  const auto amount = [](int64_t count) {
    return count < 1'000'000'000 ? formatted("{:.2f}M", ratio(count, 1e6))
                                 : formatted("{:.2f}B", ratio(count, 1e9));
  };
  const ModelSpec& spec = plan.workload().spec;
  return formatted(
      "{}, {} layers, {} parameters{}", spec.family, spec.layers.size(), amount(plan.parameters()),
      plan.trained_parameters() > 0 ? ", " + amount(plan.trained_parameters()) + " trained" : "");
}

void report(const MemoryPlan& plan) {
  const Workload& workload = plan.workload();
  note("model    {}", model_text(plan));
  if (workload.lora) note("lora     {}", coverage_text(workload.spec, *workload.lora));
  if (const auto& tower = workload.spec.vision;
      tower && workload.trains && !workload.lora && !tower->trains_blocks)
    note("images   the vision tower is frozen; --freeze-vit false trains it");
  if (workload.layout.ranks > 1) note("layout   {}", layout_text(workload.spec, workload.layout));
  if (workload.sampling && workload.sampling->layout != workload.layout) {
    note("sampler  {}{}", layout_text(workload.spec, workload.sampling->layout),
         plan.resharded_bytes() > 0 ? ", resharded for each round" : "");
  }
  if (workload.recomputes && workload.may_recompute)
    note("layers are computed again in the backward pass, to fit the memory");
  if (workload.offloads_frozen && !workload.frozen.empty())
    note("frozen models are kept in host memory between uses");
  report_memory(plan);
}

void report_engines(const MemoryPlan& plan) {
  const Layout& layout = plan.workload().layout;
  note("sampler  {}, in engines of {}", layout_text(plan.workload().spec, layout), layout.engine_ranks());
  report_memory(plan);
}

}  // namespace onefold
