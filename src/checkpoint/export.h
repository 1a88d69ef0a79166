#pragma once

#include "checkpoint/naming.h"
#include "checkpoint/pretrained.h"

namespace onefold {

// Weights, from a live model, a checkpoint or other files, on their way to Hugging Face files.
struct Export {
  const Decoder& model;      // lists the parameters; an outline will do
  WeightSource weights;      // of the base and of any adapter
  const Pretrained& origin;  // gives the config and the tokenizer
  DType dtype;               // of the files
  Naming naming;
  std::vector<TensorSource> carried;
  Json adapter_config;
  std::set<TokenId> stop_tokens;  // with which it was taught to end an answer
  std::string base_digest;        // of the weights that an adapter was trained on, where it is known
  Json rope_override;             // of those weights' config
};

// Beside an adapter: the "config" and the "weights" digest of its base, and any "rope_scaling" of the run.
constexpr const char* kBaseRecordFile = "base_model.json";
constexpr int64_t kShardBytes = 5'000'000'000;

// Both publish the folder in one step, and hold a bounded part of one tensor at a time. Every rank of the
// model makes the call, and the leader writes.

// The model, with any adapter merged into it.
void export_model(const fs::path& folder, const Export& contents, int64_t shard_bytes = kShardBytes);
void export_adapter(const fs::path& folder, const Export& contents);

}  // namespace onefold
