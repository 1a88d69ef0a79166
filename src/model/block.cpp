#include "model/block.h"

#include "model/delta_net.h"
#include "model/experts.h"
#include "model/latent_attention.h"
#include "model/self_attention.h"

namespace onefold {
namespace {

std::string in_layer(int64_t layer, std::string_view name) {
  return formatted("model.layers.{}.{}", layer, name);
}

std::unique_ptr<Branch> make_mixer(const Blueprint& blueprint, int64_t layer) {
  const LayerSpec& spec = blueprint.spec.layers[layer];
  if (spec.mixer == Mixer::kDeltaNet)
    return std::make_unique<DeltaNet>(blueprint, in_layer(layer, "linear_attn"), spec);
  if (const auto& latent = spec.attention.latent)
    return std::make_unique<LatentAttention>(blueprint, in_layer(layer, "self_attn"), spec, *latent);
  return std::make_unique<SelfAttention>(blueprint, in_layer(layer, "self_attn"), spec);
}

Cost mixer_cost(const ModelSpec& spec, const LayerSpec& layer, const Sharding& sharding) {
  if (layer.mixer == Mixer::kDeltaNet) return DeltaNet::cost(spec, sharding);
  const AttentionSpec& attention = layer.attention;
  return attention.latent ? LatentAttention::cost(spec, attention.heads, *attention.latent, sharding)
                          : SelfAttention::cost(spec, attention, sharding);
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

// Each branch keeps its norm's input, and the tokens that it has gathered.
Cost Block::cost(const ModelSpec& spec, const LayerSpec& layer, const Sharding& sharding) {
  return Cost{.divided_bytes = 2 * spec.hidden * RmsNorm::kept_bytes(spec, sharding),
              .repeated_bytes = 2 * spec.hidden * sharding.element_size} +
         mixer_cost(spec, layer, sharding) +
         (layer.has_experts ? MixtureOfExperts::cost(spec, sharding)
                            : FeedForward::cost(spec, spec.feed_forward, sharding));
}

Tensor Block::operator()(const Tensor& input, const Pass& pass) const {
  const Tensor mixed = input + (*mixer_)(mixer_norm_(input), pass);
  return mixed + (*feed_forward_)(feed_forward_norm_(mixed), pass);
}

void Block::decode(Residual& residual, const Pass& pass) const {
  residual.branch = (*mixer_)(mixer_norm_(residual), pass);
  residual.branch = (*feed_forward_)(feed_forward_norm_(residual), pass);
}

}  // namespace onefold
