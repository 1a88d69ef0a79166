#pragma once

#include "model/batch.h"
#include "model/layers.h"

namespace onefold {

constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
constexpr const char* kHeadName = "lm_head.weight";

struct ForwardOptions {
  bool use_adapters = true;
  bool recompute = false;
};

// The one model definition. It trains and it samples; only the SequenceState differs.
class Decoder {
 public:
  // The parameters are allocated, and left for a loader or Parameters::initialize to fill.
  Decoder(ModelSpec spec, std::optional<LoraSpec> lora, Trainable trainable, const Placement& placement = {});

  // Final hidden states, [tokens, hidden]. Callers apply head() to the rows that they need, a chunk at a
  // time. `state` must outlive the backward pass.
  Tensor forward(const Batch& batch, SequenceState& state, const ForwardOptions& options = {}) const;

  const ops::Weight& head() const { return head_; }  // [vocabulary, hidden]
  const ModelSpec& spec() const { return spec_; }
  const std::optional<LoraSpec>& lora() const { return lora_; }
  const Parameters& parameters() const { return parameters_; }

 private:
  ModelSpec spec_;
  std::optional<LoraSpec> lora_;
  Parameters parameters_;
  Tensor rotary_frequencies_;
  ops::Weight embedding_;
  std::vector<Block> blocks_;
  RmsNorm final_norm_;
  ops::Weight head_;
};

}  // namespace onefold
