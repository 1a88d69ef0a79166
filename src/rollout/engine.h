#pragma once

#include <set>

#include "model/decoder.h"
#include "ops/sample.h"
#include "rollout/kv_cache.h"

namespace onefold {

// A prompt to be answered several times.
struct GroupRequest {
  static auto fields(auto& self) {
    return std::tie(self.prompt_index, self.group, self.prompt, self.answers, self.max_new_tokens, self.key,
                    self.rule);
  }

  int64_t prompt_index = 0;
  int64_t group = 0;
  TokenIds prompt;
  int64_t answers = 1;
  int64_t max_new_tokens = 0;
  RandomKey key;
  std::optional<ops::SamplingRule> rule;  // instead of the engine's
};

struct SamplingConfig {
  ops::SamplingRule rule;
  std::set<TokenId> stop_tokens;
  bool records_routes = false;
};

// Samples from the model's own weight tensors. It owns the KV cache, which is released with it. The ranks of
// a tensor group make the same calls, and get the same answers.
class RolloutEngine {
 public:
  RolloutEngine(const Decoder& model, SamplingConfig sampling, const SchedulerLimits& limits);

  void add(const GroupRequest& request);
  bool idle() const { return scheduler_.idle(); }
  // One forward pass with weights of this version. Returns the answers that it finished. Replicas that share
  // experts must step together, idle or not.
  std::vector<Trajectory> step(int64_t weight_version);

  // After new weights: a prompt that is half computed starts again, so no answer begins on older ones.
  void restart_prefill() { scheduler_.restart_prefill(); }

  int64_t preemptions() const { return scheduler_.preemptions(); }
  int64_t computed_tokens() const { return computed_tokens_; }

 private:
  Tensor forward(const StepPlan& plan);
  void extend(std::span<Sequence* const> sequences, const Tensor& hidden, int64_t weight_version) const;

  const Decoder& model_;
  SamplingConfig sampling_;
  Scheduler scheduler_;
  KvCache cache_;
  int64_t computed_tokens_ = 0;
};

}  // namespace onefold
