#pragma once

#include "commands/support/options.h"
#include "model/decoder.h"
#include "train/micro_batch.h"

namespace onefold {

// The device's memory, by purpose, worked out before any of it is allocated.
class MemoryPlan {
 public:
  // Refuses a model that cannot fit.
  MemoryPlan(const ModelSpec& spec, const std::optional<LoraSpec>& lora, Trainable trainable,
             bool with_reference);

  // What fits beside the weights and their training state. Activations and the KV pool take turns.
  int64_t batch_tokens(Activations activations) const;
  int64_t kv_pool_tokens(int64_t answers_per_prompt) const;

  void add_activations(int64_t tokens, Activations activations);
  void add_kv_pool(int64_t tokens);
  void report() const;

 private:
  const ModelSpec& spec_;
  int64_t element_size_;
  int64_t parameters_ = 0;
  int64_t trained_parameters_ = 0;
  int64_t spare_bytes_ = 0;
  std::vector<std::pair<std::string, int64_t>> purposes_;
};

struct BatchOptions {
  void declare(Options& options);
  // Settles `max_tokens` where neither option was given.
  MicroBatchLimit settle(const MemoryPlan& memory, Activations activations);

  std::optional<int64_t> micro_batch_size;
  std::optional<int64_t> max_tokens;
};

}  // namespace onefold
