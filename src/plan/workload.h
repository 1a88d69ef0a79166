#pragma once

#include "model/lora.h"
#include "parallel/layout.h"

namespace onefold {

// All that decides how much memory a job needs.
struct Workload {
  struct Sampling {
    Layout layout;
    int64_t answers_per_prompt = 1;
    // On one rank.
    int64_t sequences = 1;
    int64_t prefill_tokens = 0;
    int64_t pool_tokens = 0;
    int64_t longest_sequence = 0;
    bool is_sized_by_hand = false;
    bool caches_prefixes = false;
  };

  // A further model on the trainer's ranks.
  struct Frozen {
    std::string role;
    ModelSpec spec;
  };

  ModelSpec spec;
  std::optional<LoraSpec> lora;
  Layout layout;
  bool trains = false;
  bool recomputes = false;
  bool may_recompute = false;  // if memory is short
  bool offloads_optimizer = false;
  std::vector<Frozen> frozen;
  bool offloads_frozen = false;     // to host memory, between uses
  bool may_offload_frozen = false;  // if memory is short
  int64_t teacher_hidden = 0;       // where its head is walked beside the model's
  int64_t pass_tokens = 0;          // the most in a micro-batch
  int64_t longest_sample = 0;
  int64_t largest_image = 0;  // in tokens
  // In GRPO, a sample is a prompt and one of its answers, and only that is scored.
  int64_t longest_answer = 0;
  std::optional<int64_t> shortest_prompt;  // else all are as long as the longest
  int64_t answers_per_prompt = 1;
  std::optional<Sampling> sampling;
  // In a job whose ranks have two roles:
  bool is_of_engines = false;  // this is the engines' part
  int64_t engine_ranks = 0;    // or so many further ranks are theirs
};

}  // namespace onefold
