#include "model/decoder.h"

#include "base/error.h"
#include "base/progress.h"
#include "device/backend.h"
#include "ops/rows.h"

namespace onefold {
namespace {

ParameterSpec token_table(const ModelSpec& spec, const std::string& name) {
  return {name, {spec.vocabulary, spec.hidden}, ShardLayout::rows()};
}

// A reward model's is trained with its adapter, and saved with it.
ParameterSpec head_of(const ModelSpec& spec, bool with_lora) {
  if (!spec.is_reward_model) return token_table(spec, kHeadName);
  return {.name = kScoreName,
          .shape = {1, spec.hidden},
          .kind = with_lora ? ParameterKind::kAdapter : ParameterKind::kBase};
}

ops::VocabularySplit split_vocabulary(const ModelSpec& spec, const Mesh& mesh) {
  ops::VocabularySplit split{mesh[Axis::kTensor]};
  for (int64_t rank = 0; rank < split.group.size(); ++rank) {
    split.slices.push_back(token_table(spec, kHeadName).region(mesh.layout(), rank).slices[0][0]);
  }
  return split;
}

int64_t last_stage(const Parameters& parameters) { return parameters.mesh().layout().pipeline - 1; }

// Tied to the head, it is one parameter that two stages hold.
ops::Weight add_embedding(Parameters& parameters, const ModelSpec& spec) {
  parameters.begin_layer(
      -1, spec.tied_head && last_stage(parameters) > 0 ? Shape{0, last_stage(parameters)} : Shape{0});
  return parameters.add(token_table(spec, kEmbeddingName));
}

// The first, and any other with a layer that a deepstack adds to.
Shape stages_with_tower(const ModelSpec& spec, const VisionSpec& vision, const Layout& layout) {
  Shape stages;
  for (int64_t first_layer = 0; const int64_t layers : layout.stage_layers(std::ssize(spec.layers))) {
    if (stages.empty() || first_layer < std::ssize(vision.deepstack)) stages.push_back(std::ssize(stages));
    first_layer += layers;
  }
  return stages;
}

std::optional<ImageEmbedder> add_tower(const Blueprint& blueprint, ImageStores stores) {
  const std::optional<VisionSpec>& vision = blueprint.spec.vision;
  if (!vision) return std::nullopt;
  blueprint.parameters.begin_layer(
      -1, stages_with_tower(blueprint.spec, *vision, blueprint.parameters.mesh().layout()));
  return ImageEmbedder(blueprint, *vision, std::move(stores));
}

// Every stage lists the parameters of all layers, and keeps its own blocks.
std::vector<Block> add_blocks(const Blueprint& blueprint) {
  const Mesh& mesh = blueprint.parameters.mesh();
  const Shape stage_layers = mesh.layout().stage_layers(std::ssize(blueprint.spec.layers));
  std::vector<Block> blocks;
  int64_t layer = 0;
  for (int64_t stage = 0; stage < std::ssize(stage_layers); ++stage) {
    for (const int64_t end = layer + stage_layers[stage]; layer < end; ++layer) {
      blueprint.parameters.begin_layer(layer, {stage});
      Block block(blueprint, layer);
      if (stage == mesh[Axis::kPipeline].rank()) blocks.push_back(std::move(block));
    }
  }
  blueprint.parameters.begin_layer(layer, {last_stage(blueprint.parameters)});
  return blocks;
}

}  // namespace

Decoder::Decoder(ModelSpec spec, std::optional<LoraSpec> lora, Trainable trainable, Placement placement,
                 ImageStores images)
    : spec_(std::move(spec)),
      lora_(std::move(lora)),
      rotary_frequencies_(placement.shapes_only ? Tensor()
                                                : to_tensor(spec_.rotary.frequencies, backend().device())),
      parameters_(std::move(placement), trainable),
      vocabulary_(split_vocabulary(spec_, mesh())),
      embedding_(add_embedding(parameters_, spec_)),
      embedder_(add_tower({spec_, lora_, parameters_}, std::move(images))),
      blocks_(add_blocks({spec_, lora_, parameters_})),
      final_norm_({spec_, lora_, parameters_}, "model.norm", spec_.hidden),
      head_(spec_.tied_head ? embedding_ : parameters_.add(head_of(spec_, lora_.has_value()))) {}

Decoder Decoder::outline(ModelSpec spec, std::optional<LoraSpec> lora, Trainable trainable,
                         const Layout& layout) {
  return {std::move(spec), std::move(lora), trainable, {Mesh::unconnected(layout), /*shapes_only=*/true}};
}

int64_t Decoder::layers_with_experts() const {
  return std::ranges::count_if(blocks_,
                               [&](const Block& block) { return spec_.layers[block.layer()].has_experts; });
}

bool Decoder::embeds_images() const {
  return spec_.vision &&
         mesh()[Axis::kPipeline].rank() <= stages_with_tower(spec_, *spec_.vision, mesh().layout()).back();
}

void Decoder::expect(std::span<const Image> images) const {
  if (!images.empty() && embedder_ && embeds_images()) embedder_->expect(images);
}

ops::RotaryAngles Decoder::angles_at(const Tensor& positions) const {
  if (positions.dim() > 1 && !spec_.vision)
    fail("a sample has an image, and the model was loaded without its tower");
  const Tensor by_pair =
      positions.dim() > 1 && spec_.vision
          ? positions.index_select(1, to_tensor(spec_.vision->rotary_axes, positions.device()))
          : positions;
  return ops::rotary_angles(by_pair, rotary_frequencies_, backend().dtype(), spec_.rotary.factor);
}

Tensor Decoder::forward(const Batch& batch, SequenceState& state, const ForwardOptions& options,
                        const Tensor& input) const {
  const Pass pass{
      &state, split_of(batch), angles_at(batch.positions), {options.use_adapters, batch.dropout_keys}};
  const Group& stage = mesh()[Axis::kPipeline];
  const ImageTerms images =
      embedder_ && embeds_images()
          ? (*embedder_)(batch, {options.use_adapters, options.recompute, options.image_features})
          : ImageTerms();
  Tensor hidden = input;
  if (stage.is_first()) {
    hidden = ops::embedding(embedding_, batch.tokens, vocabulary_);
    hidden = pass.summed(images.empty() ? hidden : images.put_into(hidden, 0));
  }
  for (const Block& block : blocks_) {
    hidden = options.recompute
                 ? ops::recomputed({hidden}, [&block, pass](const Tensors& x) { return block(x[0], pass); })
                 : block(hidden, pass);
    if (const int64_t output = block.layer() + 1; !images.empty() && output < images.values.size(1))
      hidden = hidden + pass.summed(images.put_into(hidden.new_zeros({batch.size(), spec_.hidden}), output));
    if (options.on_gradients && hidden.requires_grad()) {
      hidden.register_hook([done = options.on_gradients,
                            next = block.layer() + 1](const Tensor& /*gradient*/) { done(next); });
    }
    mark_progress();
  }
  return stage.is_last() ? ops::gather_tokens(final_norm_(hidden), pass.tokens) : hidden;
}

Tensor Decoder::decode(const Tensor& tokens, const Tensor& positions, SequenceState& state,
                       const ops::EngineRows& rows) const {
  const Pass pass{.state = &state, .angles = angles_at(positions), .step = &rows};
  const Tensor embedded = pass.summed(ops::embedding(embedding_, tokens, vocabulary_));
  Residual residual{embedded.new_zeros(embedded.sizes()), embedded};
  for (const Block& block : blocks_) block.decode(residual, pass);
  return rows.own(final_norm_(residual));
}

}  // namespace onefold
