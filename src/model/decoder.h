#pragma once

#include "model/batch.h"
#include "model/block.h"
#include "model/image_embedder.h"
#include "ops/vocabulary.h"

namespace onefold {

constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
constexpr const char* kHeadName = "lm_head.weight";
constexpr const char* kScoreName = "score.weight";

struct ForwardOptions {
  bool use_adapters = true;
  bool recompute = false;
  // The backward pass calls it once the layers from this one on have their gradients.
  std::function<void(int64_t layer)> on_gradients;
  FeatureCache* image_features = nullptr;  // see ImageEmbedder::Use
};

// The one model definition. It trains and it samples; only the SequenceState differs.
class Decoder {
 public:
  // This rank's shards are allocated, and left for Parameters::load to fill.
  Decoder(ModelSpec spec, std::optional<LoraSpec> lora, Trainable trainable, Placement placement = {},
          ImageStores images = {});
  // Lists the parameters and allocates none.
  static Decoder outline(ModelSpec spec, std::optional<LoraSpec> lora,
                         Trainable trainable = Trainable::kNothing, const Layout& layout = {});

  // This pipeline stage's part of the model. Stages pass on [own tokens, hidden], as `input`. The last gives
  // the final hidden states, [tokens, hidden], and callers apply head() to the rows that they need, a chunk
  // at a time. `state` must outlive the backward pass.
  Tensor forward(const Batch& batch, SequenceState& state, const ForwardOptions& options = {},
                 const Tensor& input = {}) const;

  // The same for one token of each sequence, with no wait and no shape that depends on a value. tokens and
  // positions [rows] -> [rows, hidden]. There is one stage.
  Tensor decode(const Tensor& tokens, const Tensor& positions, SequenceState& state,
                const ops::EngineRows& rows) const;

  // Those that a pass will soon have are decoded meanwhile.
  void expect(std::span<const Image> images) const;
  // Empty without a tower.
  ImageStores image_stores() const { return embedder_ ? embedder_->stores() : ImageStores(); }

  // [own vocabulary, hidden], or a reward model's [1, hidden].
  const ops::Weight& head() const { return head_; }
  const ops::VocabularySplit& vocabulary() const { return vocabulary_; }
  ops::TokenSplit split_of(const Batch& batch) const { return {mesh()[Axis::kTensor], batch.size()}; }
  const ModelSpec& spec() const { return spec_; }
  const std::optional<LoraSpec>& lora() const { return lora_; }
  const Parameters& parameters() const { return parameters_; }
  const Mesh& mesh() const { return parameters_.mesh(); }
  // Of this stage.
  int64_t layers_with_experts() const;

 private:
  bool embeds_images() const;
  ops::RotaryAngles angles_at(const Tensor& positions) const;

  ModelSpec spec_;
  std::optional<LoraSpec> lora_;
  Tensor rotary_frequencies_;
  Parameters parameters_;
  ops::VocabularySplit vocabulary_;
  ops::Weight embedding_;
  std::optional<ImageEmbedder> embedder_;
  std::vector<Block> blocks_;
  RmsNorm final_norm_;
  ops::Weight head_;
};

}  // namespace onefold
