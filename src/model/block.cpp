#include "model/block.h"

#include "model/delta_net.h"
#include "model/experts.h"
#include "model/self_attention.h"

namespace onefold {
namespace {

std::string in_layer(int64_t layer, std::string_view name) {
  return formatted("model.layers.{}.{}", layer, name);
}

std::unique_ptr<Branch> make_mixer(const Blueprint& blueprint, int64_t layer) {
  const LayerSpec& spec = blueprint.spec.layers[layer];
  if (spec.mixer == Mixer::kDeltaNet)
    return std::make_unique<DeltaNet>(blueprint, in_layer(layer, "linear_attn"), spec.mixer_index);
  return std::make_unique<SelfAttention>(blueprint, in_layer(layer, "self_attn"), spec.mixer_index);
}

std::unique_ptr<Branch> make_feed_forward(const Blueprint& blueprint, int64_t layer) {
  const LayerSpec& spec = blueprint.spec.layers[layer];
  if (spec.has_experts)
    return std::make_unique<MixtureOfExperts>(blueprint, in_layer(layer, "mlp"), spec.experts_index);
  return std::make_unique<FeedForward>(blueprint, in_layer(layer, "mlp"), blueprint.spec.feed_forward);
}

}  // namespace

Block::Block(const Blueprint& blueprint, int64_t layer)
    : layer_(layer),
      mixer_norm_(blueprint, in_layer(layer, "input_layernorm"), blueprint.spec.hidden),
      mixer_(make_mixer(blueprint, layer)),
      feed_forward_norm_(blueprint, in_layer(layer, "post_attention_layernorm"), blueprint.spec.hidden),
      feed_forward_(make_feed_forward(blueprint, layer)) {}

Tensor Block::operator()(const Tensor& input, const Pass& pass) const {
  const Tensor mixed = input + (*mixer_)(mixer_norm_(input), pass);
  return mixed + (*feed_forward_)(feed_forward_norm_(mixed), pass);
}

void Block::decode(Residual& residual, const Pass& pass) const {
  residual.branch = (*mixer_)(mixer_norm_(residual), pass);
  residual.branch = (*feed_forward_)(feed_forward_norm_(residual), pass);
}

}  // namespace onefold
