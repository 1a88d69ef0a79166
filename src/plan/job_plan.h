#pragma once

#include "parallel/roles.h"
#include "plan/memory_plan.h"
#include "rollout/rollout_config.h"
#include "train/shares.h"

namespace onefold {

// These change speed and memory, and otherwise only rounding. One that is left open is chosen to fit.
struct Sizes {
  std::optional<int64_t> micro_batch_samples;
  std::optional<int64_t> micro_batch_tokens;
  std::optional<int64_t> running_sequences;
  std::optional<int64_t> pool_tokens;
  int64_t prefill_tokens = 2048;
};

// What a job asks for, before its device and its data are known.
struct JobRequest {
  struct Saving {
    int64_t checkpoints = 0;  // on the disk at once
    bool with_optimizer = true;
    bool merges_lora = false;
  };

  int64_t ranks() const { return workload.layout.ranks + workload.engine_ranks; }
  // Colocated, both are on the same ranks.
  Roles roles() const;

  // With a model's tower, which is known only once the data is.
  JobRequest with_images(const std::optional<VisionSpec>& vision, int64_t largest_image) const;

  Workload workload;
  Sizes sizes;
  std::optional<Workload> engines;  // where they have ranks of their own
  Saving saving;
  int64_t ranks_per_host = 1;
};

// A run measures these, and `onefold plan` assumes them.
struct DataFacts {
  // Both 0 in a job that only samples.
  int64_t longest_sample = 0;
  int64_t samples_per_step = 0;

  // In a job that samples, for training and evaluation alike.
  int64_t longest_prompt = 0;
  int64_t prompts_at_once = 0;
  RolloutConfig longest_answers;
  std::optional<int64_t> shortest_prompt;
};

// What `onefold plan` prints, and a run obeys.
struct JobPlan {
  const Workload& workload() const { return memory.workload(); }
  const MemoryPlan& sampler() const { return engines ? *engines : memory; }
  int64_t peak_memory() const { return std::max(memory.usage().peak(), sampler().usage().peak()); }
  int64_t checkpoint_bytes() const;
  // The checkpoints and the result.
  int64_t disk_bytes() const;

  JobRequest request;
  MemoryPlan memory;
  std::optional<MemoryPlan> engines;
  Sizes sizes;  // as chosen
  MicroBatchLimit micro_batch;
  SchedulerLimits scheduler;
};

// Refuses a KV pool that cannot hold the longest sequence.
JobPlan plan_job(const JobRequest& request, const DeviceProfile& device, const DataFacts& data);

}  // namespace onefold
