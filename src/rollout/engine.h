#pragma once

#include <set>

#include "model/decoder.h"
#include "ops/sample.h"
#include "rollout/runner.h"

namespace onefold {

// A prompt to be answered several times.
struct GroupRequest {
  static auto fields(auto& self) {
    return std::tie(self.prompt_index, self.group, self.prompt, self.answers, self.max_new_tokens, self.key,
                    self.rule, self.first_sample, self.id, self.ignores_stop_tokens, self.stop_strings,
                    self.streams, self.shared_tokens, self.images);
  }

  int64_t prompt_index = 0;
  int64_t group = 0;
  TokenIds prompt;
  int64_t answers = 1;
  int64_t max_new_tokens = 0;
  RandomKey key;
  std::optional<ops::SamplingRule> rule;  // instead of the engine's
  int64_t first_sample = 0;               // of its group, whose other answers may be sampled elsewhere
  // Of its first answer; the others have the next numbers. An episode's turns all have the same.
  int64_t id = 0;
  bool ignores_stop_tokens = false;
  std::vector<std::string> stop_strings;
  bool streams = false;  // its tokens are reported as they are drawn
  // How much of the prompt others may begin with, if the engine has a prefix cache. Less than all of it.
  int64_t shared_tokens = 0;
  Images images;
};

struct DrawnToken {
  int64_t request;
  TokenId token;
  float logprob;
};

struct SamplingConfig {
  ops::SamplingRule rule;
  std::set<TokenId> stop_tokens;
  bool records_routes = false;
  std::span<const std::string> token_texts;  // for stop strings
};

// Samples from the model's own weight tensors. It owns the KV cache, which is released with it. The ranks of
// a tensor group make the same calls, and get the same answers.
class RolloutEngine : NonCopyable {
 public:
  RolloutEngine(const Decoder& model, SamplingConfig sampling, const SchedulerLimits& limits);
  ~RolloutEngine();

  void add(const GroupRequest& request);
  void abort(int64_t request) { scheduler_.abort(request); }
  bool idle() const { return scheduler_.idle(); }
  // Launches one forward pass with weights of this version, and returns the answers that are finished. On an
  // accelerator it then waits only for the step before, so that the device always has work. Replicas
  // that share experts must step together, idle or not.
  std::vector<Trajectory> step(int64_t weight_version);
  // Of the requests that stream, since the last call.
  std::vector<DrawnToken> take_tokens() { return std::exchange(drawn_, {}); }

  // From now on no answer begins on anything that older weights have computed.
  void on_new_weights() {
    scheduler_.on_new_weights();
    runner_.forget_images();
  }
  // Samples so many tokens at temperature 1 through the usual steps, while the other sequences wait. All
  // together have at most KvCache::kProbeTokens. Replicas that share experts call it together.
  Trajectory probe(const TokenIds& prompt, int64_t new_tokens, RandomKey key);

  int64_t preemptions() const { return scheduler_.preemptions(); }
  int64_t computed_tokens() const { return computed_tokens_; }

 private:
  // A step whose tokens the host has not seen.
  struct Launched {
    std::vector<Sequence*> sequences;  // by row
    StepResults results;
    int64_t weight_version = 0;
  };

  Launched launch(const StepPlan& plan, int64_t weight_version);
  Launched launch_prefill(std::span<const StepPlan::Chunk> chunks);
  Launched launch_decode(std::span<const StepPlan::Chunk> chunks, const StepShape& shape);
  void collect(const Launched& step);
  FinishReason finish_at(TokenId token, Sequence& sequence) const;

  const Decoder& model_;
  SamplingConfig sampling_;
  Scheduler scheduler_;
  Runner runner_;
  bool runs_ahead_;
  bool caches_prefixes_;
  Launched in_flight_;
  std::vector<DrawnToken> drawn_;
  int64_t computed_tokens_ = 0;
};

}  // namespace onefold
