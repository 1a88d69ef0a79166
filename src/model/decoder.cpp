#include "model/decoder.h"

#include "device/backend.h"
#include "ops/rows.h"

namespace onefold {
namespace {

ops::Weight add_word_table(Parameters& parameters, const ModelSpec& spec, const std::string& name) {
  return parameters.add(ParameterSpec{name, {spec.vocabulary, spec.hidden}, ShardLayout::rows()});
}

// This pipeline stage's range of layers.
std::vector<Block> build_blocks(const Blueprint& blueprint) {
  const Group& stage = blueprint.parameters.mesh()[Axis::kPipeline];
  const auto first_layer = [&](int64_t rank) { return blueprint.spec.layers * rank / stage.size; };
  std::vector<Block> blocks;
  for (int64_t layer = first_layer(stage.rank); layer < first_layer(stage.rank + 1); ++layer) {
    blocks.emplace_back(blueprint, layer);
  }
  return blocks;
}

}  // namespace

Decoder::Decoder(ModelSpec spec, std::optional<LoraSpec> lora, Trainable trainable,
                 const Placement& placement)
    : spec_(std::move(spec)),
      lora_(std::move(lora)),
      parameters_(placement, trainable),
      rotary_frequencies_(to_tensor(spec_.rotary_frequencies, backend().device())),
      embedding_(add_word_table(parameters_, spec_, kEmbeddingName)),
      blocks_(build_blocks({spec_, lora_, parameters_})),
      final_norm_({spec_, lora_, parameters_}, "model.norm", spec_.hidden),
      head_(spec_.tied_head ? embedding_ : add_word_table(parameters_, spec_, kHeadName)) {}

Tensor Decoder::forward(const Batch& batch, SequenceState& state, const ForwardOptions& options) const {
  const Pass pass{&state,
                  ops::rotary_angles(batch.positions, rotary_frequencies_, backend().dtype()),
                  {options.use_adapters, batch.dropout_keys}};
  Tensor hidden = ops::embedding(embedding_, batch.tokens);
  for (const Block& block : blocks_) {
    hidden = options.recompute
                 ? ops::recomputed(hidden, [&block, pass](const Tensor& x) { return block(x, pass); })
                 : block(hidden, pass);
  }
  return final_norm_(hidden);
}

}  // namespace onefold
