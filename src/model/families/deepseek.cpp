// DeepSeek-V3, and the GLM models that took its router and its attention.

#include <cmath>

#include "base/error.h"
#include "base/numbers.h"
#include "model/families/readers.h"
#include "model/families/rope.h"

namespace onefold {
namespace {

// A null is false.
bool is_on_by_default(const Json& config, const std::string& key) {
  return !config.contains(key) || member_or(config, key, false);
}

void begin_experts_at(int64_t first, ModelSpec& spec) {
  for (int64_t layer = 0; layer < std::ssize(spec.layers); ++layer)
    spec.layers[layer].has_experts = layer >= first;
}

// The layers that have them are chosen already.
ModelSpec with_sigmoid_experts(ModelSpec spec, const Json& config, const SigmoidRule& defaults) {
  require(config, "scoring_func", "sigmoid");
  require(config, "topk_method", "noaux_tc");
  require(config, "moe_layer_freq", 1);
  spec.prediction_layers =
      member_or(config, "num_nextn_predict_layers", member_or<int64_t>(config, "num_mtp_layers", 1));
  if (spec.layers_with_experts() == 0) return spec;
  ExpertsSpec& experts = spec.experts = read_experts(config, "n_routed_experts");
  experts.shared_width = experts.width * size_at(config, "n_shared_experts", 1);
  experts.normalizes_weights = is_on_by_default(config, "norm_topk_prob");
  const SigmoidRule rule{size_at(config, "n_group", defaults.groups),
                         size_at(config, "topk_group", defaults.kept_groups),
                         member_or(config, "routed_scaling_factor", defaults.scale)};
  const int64_t group_size = experts.count / rule.groups;
  if (experts.count % rule.groups != 0 || group_size < 2)
    refuse(R"("n_group" is {}; it must divide the {} experts into groups of two or more)", rule.groups,
           experts.count);
  if (rule.kept_groups > rule.groups || rule.kept_groups * group_size < experts.per_token) {
    refuse(R"("topk_group" is {}; it must be from {} to {}, for a token to find its {} experts)",
           rule.kept_groups, ceil_div(experts.per_token, group_size), rule.groups, experts.per_token);
  }
  experts.sigmoid = rule;
  return spec;
}

AttentionSpec read_latent_attention(const Json& config, int64_t default_query_rank) {
  LatentSpec latent{.size = size_at(config, "kv_lora_rank"),
                    .query_rank = size_or_none_at(config, "q_lora_rank", default_query_rank),
                    .plain_size = size_at(config, "qk_nope_head_dim"),
                    .rotary_size = size_at(config, "qk_rope_head_dim"),
                    .value_size = size_at(config, "v_head_dim"),
                    .interleaved = is_on_by_default(config, "rope_interleave")};
  const int64_t heads = size_at(config, "num_attention_heads");
  const int64_t key_size = latent.plain_size + latent.rotary_size;
  require(config, "num_key_value_heads", heads);
  require(config, "head_dim", latent.rotary_size);
  require(config, "qk_head_dim", key_size);
  latent.scale = score_factor_of_latents(config) / std::sqrt(static_cast<double>(key_size));
  const bool has_bias = member_or(config, "attention_bias", false);
  return {.heads = heads,
          .kv_heads = heads,
          .head_size = std::max(key_size, latent.value_size),
          .qkv_bias = has_bias,
          .output_bias = has_bias,
          .latent = latent};
}

}  // namespace

ModelSpec read_deepseek_v3(const Json& config) {
  ModelSpec spec = read_decoder(config, read_latent_attention(config, 1536), {.max_positions = 4096});
  begin_experts_at(member_or<int64_t>(config, "first_k_dense_replace", 3), spec);
  return with_sigmoid_experts(std::move(spec), config, {.groups = 8, .kept_groups = 4, .scale = 2.5});
}

ModelSpec read_glm4_moe(const Json& config) {
  AttentionSpec attention = read_heads(config);
  attention.qkv_bias = member_or(config, "attention_bias", false);
  attention.query_key_norm = member_or(config, "use_qk_norm", false);
  ModelSpec spec =
      read_decoder(config, attention, {.max_positions = 131072, .norm_epsilon = 1e-5, .rotary_share = 0.5});
  begin_experts_at(member_or<int64_t>(config, "first_k_dense_replace", 1), spec);
  return with_sigmoid_experts(std::move(spec), config, {});
}

ModelSpec read_glm4_moe_lite(const Json& config) {
  ModelSpec spec = read_decoder(config, read_latent_attention(config, 768),
                                {.max_positions = 202752, .norm_epsilon = 1e-5});
  if (const Json& types = member(config, "mlp_layer_types"); types.is_null()) {
    // transformers does not read this key, and other libraries do.
    require(config, "first_k_dense_replace", 1);
    begin_experts_at(1, spec);
  } else {
    for (size_t layer = 0; layer < spec.layers.size(); ++layer) {
      if (layer >= types.size() || (types[layer] != "dense" && types[layer] != "sparse"))
        refuse(R"("mlp_layer_types" needs "dense" or "sparse" for layer {})", layer);
      spec.layers[layer].has_experts = types[layer] == "sparse";
    }
  }
  return with_sigmoid_experts(std::move(spec), config, {.scale = 1.8});
}

}  // namespace onefold
