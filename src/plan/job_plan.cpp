#include "plan/job_plan.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace onefold {
namespace {

constexpr int64_t kUsualRunning = 256;

MicroBatchLimit plan_passes(const DataFacts& data, MemoryPlan& memory, Sizes& sizes) {
  const Layout& layout = memory.workload().layout;
  const int64_t longest = data.longest_sample;
  const int64_t unit = token_unit(memory.workload().spec);
  const int64_t own_samples = ceil_div(data.samples_per_step, layout.data());
  const int64_t most_samples = std::min(own_samples, sizes.micro_batch_samples.value_or(own_samples));
  const auto pass_tokens = [&](int64_t limit) {
    return std::clamp(limit, longest, most_samples * ceil_div(longest, unit) * unit);
  };
  // Smaller passes cost less than recomputing, down to one sample each.
  const int64_t least =
      pass_tokens(sizes.micro_batch_tokens.value_or(sizes.micro_batch_samples ? most_samples * longest : 0));
  memory.set_passes(least, longest);
  memory.choose_offload(least, longest);
  memory.choose_recompute(least);
  if (!sizes.micro_batch_tokens && !sizes.micro_batch_samples) {
    // A pipeline idles unless it has several micro-batches for each stage.
    const int64_t filling = ceil_div(own_samples * longest, 4 * layout.pipeline);
    sizes.micro_batch_tokens =
        layout.pipeline > 1 ? std::min(memory.fitting_pass_tokens(), filling) : memory.fitting_pass_tokens();
  }
  const MicroBatchLimit limit{sizes.micro_batch_tokens.value_or(std::numeric_limits<int64_t>::max()),
                              sizes.micro_batch_samples, unit};
  memory.set_passes(pass_tokens(limit.tokens), longest);
  return limit;
}

SchedulerLimits plan_sampling(const DataFacts& data, MemoryPlan& memory, Sizes& sizes) {
  const RolloutConfig& answers = data.longest_answers;
  Workload::Sampling sampling = memory.workload().sampling.value_or(Workload::Sampling{});
  const int64_t groups = ceil_div(data.prompts_at_once, sampling.layout.data());
  const int64_t longest = sampling.longest_sequence = answers.longest_sequence(data.longest_prompt);
  sampling.caches_prefixes = answers.is_multi_turn;
  sampling.prefill_tokens =
      std::min(sizes.prefill_tokens,
               groups * (answers.is_multi_turn ? answers.answers * longest : data.longest_prompt));
  sampling.is_sized_by_hand = sizes.running_sequences || sizes.pool_tokens;
  sampling.sequences = kUsualRunning;
  const int64_t running =
      sizes.running_sequences ? *sizes.running_sequences : memory.fitting_sequences(sampling);
  sampling.sequences = std::min(running, groups * answers.answers);
  const int64_t block_tokens = memory.device().kv_block_tokens;
  SchedulerLimits limits =
      SchedulerLimits{
          .block_tokens = block_tokens, .running_sequences = running, .prefill_tokens = sizes.prefill_tokens}
          .with_window_of(memory.workload().spec);
  const int64_t least = limits.held(longest);
  const int64_t pool_tokens =
      sizes.pool_tokens ? *sizes.pool_tokens : std::max(least, memory.fitting_pool_tokens(sampling));
  if (pool_tokens < least) {
    refuse(
        "a KV pool of {} tokens cannot hold the longest sequence, of {}; raise --kv-pool-tokens or lower "
        "--rollout-max-response-len",
        pool_tokens, least);
  }
  sizes.running_sequences = running;
  sizes.pool_tokens = pool_tokens;
  if (longest < answers.longest_opening(data.longest_prompt) + answers.max_new_tokens)
    note("context  {} tokens; an answer that reaches it is cut off there", answers.context);

  limits.blocks = ceil_div(pool_tokens, block_tokens);
  const SchedulerLimits used = limits_for(data.longest_prompt, groups, answers, limits);
  sampling.sequences = used.slots();
  sampling.pool_tokens = used.blocks * block_tokens;
  memory.set_sampling(sampling);
  // An engine on ranks of its own keeps one pool for the whole job.
  return memory.workload().is_of_engines ? used : limits;
}

}  // namespace

JobPlan plan_job(const JobRequest& request, const DeviceProfile& device, const DataFacts& data) {
  Workload workload = request.workload;
  workload.shortest_prompt = data.shortest_prompt;
  JobPlan plan{.request = request, .memory = {workload, device}, .sizes = request.sizes};
  if (request.engines) plan.engines.emplace(*request.engines, device);
  if (data.samples_per_step > 0) plan.micro_batch = plan_passes(data, plan.memory, plan.sizes);
  if (data.prompts_at_once > 0)
    plan.scheduler = plan_sampling(data, plan.engines ? *plan.engines : plan.memory, plan.sizes);
  return plan;
}

JobRequest JobRequest::with_images(const std::optional<VisionSpec>& vision, int64_t largest_image) const {
  JobRequest request = *this;
  for (Workload* part : {&request.workload, request.engines ? &*request.engines : &request.workload}) {
    part->spec.vision = vision;
    part->largest_image = largest_image;
  }
  return request;
}

Roles JobRequest::roles() const {
  const auto& sampling = (engines ? *engines : workload).sampling;
  return {workload.layout, sampling ? sampling->layout : workload.layout};
}

int64_t JobPlan::checkpoint_bytes() const {
  return memory.optimizer_bytes() / (request.saving.with_optimizer ? 1 : 3);
}

int64_t JobPlan::disk_bytes() const {
  const int64_t exported =
      memory.trained_parameters() + (request.saving.merges_lora ? memory.parameters() : 0);
  return (request.saving.checkpoints * checkpoint_bytes()) +
         (exported * static_cast<int64_t>(c10::elementSize(memory.device().dtype)));
}

}  // namespace onefold
