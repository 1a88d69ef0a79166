#include "model/families/readers.h"

#include <utility>

#include "base/error.h"
#include "model/families/rope.h"

namespace onefold {

int64_t size_at(const Json& config, const std::string& key, int64_t fallback) {
  const Json& value = member(config, key);
  if (value.is_null() && fallback > 0) return fallback;
  if (!value.is_number_integer() || value.get<int64_t>() <= 0) {
    refuse(R"("{}" is {}; it must be a positive integer)", key, value.is_null() ? "missing" : to_text(value));
  }
  return value;
}

int64_t size_or_none_at(const Json& config, const std::string& key, int64_t fallback) {
  return config.contains(key) && config[key].is_null() ? 0 : size_at(config, key, fallback);
}

void require(const Json& config, const std::string& key, const Json& supported) {
  const Json& value = member(config, key);
  if (!value.is_null() && value != supported) {
    refuse(R"("{}" is {}; Onefold supports only {})", key, to_text(value), to_text(supported));
  }
}

const Json& type_of_layer(const Json& config, size_t layer) {
  const Json& types = member(config, "layer_types");
  if (types.is_null()) return types;
  if (layer >= types.size())
    refuse(R"("layer_types" has no entry for layer {}; it needs one per layer)", layer);
  return types[layer];
}

AttentionSpec read_heads(const Json& config, int64_t default_head_size) {
  const int64_t heads = size_at(config, "num_attention_heads");
  const int64_t kv_heads = size_at(config, "num_key_value_heads", heads);
  if (heads % kv_heads != 0)
    refuse(R"("num_key_value_heads" is {}; it must divide the {} attention heads)", kv_heads, heads);
  if (default_head_size == 0) default_head_size = size_at(config, "hidden_size") / heads;
  return {heads, kv_heads, size_at(config, "head_dim", default_head_size)};
}

ModelSpec read_decoder(const Json& config, const AttentionSpec& attention, const DecoderDefaults& defaults) {
  constexpr int64_t kMostLayers = 4096;
  const int64_t layers = size_at(config, "num_hidden_layers");
  if (layers > kMostLayers) refuse(R"("num_hidden_layers" is {}; the limit is {})", layers, kMostLayers);
  if (!defaults.may_slide) require(config, "use_sliding_window", false);
  const Rope rope(config, size_at(config, "max_position_embeddings", defaults.max_positions));
  return {.layers = std::vector(layers, LayerSpec{.attention = attention}),
          .hidden = size_at(config, "hidden_size"),
          .vocabulary = size_at(config, "vocab_size"),
          .max_positions = rope.context(),
          .rotary = rope.rotary(attention.latent ? attention.latent->rotary_size : attention.head_size,
                                defaults.rotary_share),
          .norm_epsilon = member_or(config, "rms_norm_eps", defaults.norm_epsilon),
          .initializer_range = member_or(config, "initializer_range", 0.02)};
}

ExpertsSpec read_experts(const Json& config, const std::string& count_key) {
  const ExpertsSpec sizes{
      .count = size_at(config, config.contains("num_local_experts") ? "num_local_experts" : count_key),
      .per_token = size_at(config, "num_experts_per_tok"),
      .width = size_at(config, "moe_intermediate_size")};
  if (sizes.per_token > sizes.count) {
    refuse(R"("num_experts_per_tok" is {}; it cannot exceed the {} experts)", sizes.per_token, sizes.count);
  }
  if (!std::in_range<uint16_t>(sizes.count))
    refuse("{} experts are too many; the limit is 65535", sizes.count);
  return sizes;
}

}  // namespace onefold
