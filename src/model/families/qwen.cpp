#include "base/error.h"
#include "model/families/readers.h"

namespace onefold {
namespace {

int64_t qwen_window(const Json& config) {
  return member_or(config, "use_sliding_window", false) ? size_or_none_at(config, "sliding_window", 4096) : 0;
}

AttentionSpec qwen3_attention(const Json& config, int64_t default_head_size) {
  AttentionSpec attention = read_heads(config, default_head_size);
  attention.qkv_bias = attention.output_bias = member_or(config, "attention_bias", false);
  attention.query_key_norm = true;
  return attention;
}

ModelSpec read_dense_qwen(const Json& config, const AttentionSpec& attention) {
  ModelSpec spec = read_decoder(config, attention, {.may_slide = true});
  const int64_t window = qwen_window(config);
  for (int64_t layer = 0; layer < std::ssize(spec.layers) && window > 0; ++layer) {
    const Json& type = type_of_layer(config, layer);
    if (type.is_null() ? layer >= member_or<int64_t>(config, "max_window_layers", 28)
                       : type == "sliding_attention")
      spec.layers[layer].attention.window = window;
  }
  return spec;
}

void choose_sparse_layers(const Json& config, ModelSpec& spec) {
  const auto dense = member_or(config, "mlp_only_layers", std::vector<int64_t>());
  for (int64_t layer = 0; layer < std::ssize(spec.layers); ++layer) {
    spec.layers[layer].has_experts =
        std::ranges::count(dense, layer) == 0 && (layer + 1) % size_at(config, "decoder_sparse_step", 1) == 0;
  }
}

DeltaNetSpec read_delta_net(const Json& config) {
  const DeltaNetSpec sizes{
      size_at(config, "linear_num_key_heads", 16), size_at(config, "linear_num_value_heads", 32),
      size_at(config, "linear_key_head_dim", 128), size_at(config, "linear_value_head_dim", 128),
      size_at(config, "linear_conv_kernel_dim", 4)};
  if (sizes.value_heads % sizes.key_heads != 0) {
    refuse(R"("linear_num_key_heads" is {}; it must divide the {} value heads)", sizes.key_heads,
           sizes.value_heads);
  }
  return sizes;
}

ExpertsSpec read_experts_with_a_gated_one(const Json& config, bool normalizes) {
  ExpertsSpec experts = read_experts(config, "num_experts");
  experts.shared_width = size_at(config, "shared_expert_intermediate_size");
  experts.normalizes_weights = normalizes;
  experts.gates_shared = true;
  return experts;
}

Json with_defaults_of_qwen3_vl(const Json& config) {
  Json whole{{"rope_theta", 500000.0}, {"max_position_embeddings", 128000}};
  whole.update(config);
  require(whole, "use_sliding_window", false);
  return whole;
}

}  // namespace

ModelSpec read_qwen2(const Json& config) {
  AttentionSpec attention = read_heads(config);
  attention.qkv_bias = true;
  return read_dense_qwen(config, attention);
}

ModelSpec read_qwen3(const Json& config) { return read_dense_qwen(config, qwen3_attention(config, 128)); }

ModelSpec read_qwen3_moe(const Json& config) {
  AttentionSpec attention = qwen3_attention(config, 0);
  attention.window = qwen_window(config);
  ModelSpec spec = read_decoder(config, attention, {.may_slide = true});
  choose_sparse_layers(config, spec);
  if (spec.layers_with_experts() == 0) return spec;
  spec.experts = read_experts(config, "num_experts");
  spec.experts.normalizes_weights = member_or(config, "norm_topk_prob", false);
  return spec;
}

ModelSpec read_qwen3_vl(const Json& config) { return read_qwen3(with_defaults_of_qwen3_vl(config)); }

ModelSpec read_qwen3_vl_moe(const Json& config) {
  ModelSpec spec = read_qwen3_moe(with_defaults_of_qwen3_vl(config));
  spec.experts.normalizes_weights = true;
  return spec;
}

ModelSpec read_qwen3_5(const Json& config) {
  AttentionSpec attention = qwen3_attention(config, 256);
  attention.gated = true;
  ModelSpec spec = read_decoder(config, attention, {.rotary_share = 0.25});
  spec.zero_centered_norms = true;
  for (int64_t layer = 0; layer < std::ssize(spec.layers); ++layer) {
    const Json& type = type_of_layer(config, layer);
    if (type.is_null() ? (layer + 1) % size_at(config, "full_attention_interval", 4) != 0
                       : type == "linear_attention")
      spec.layers[layer].mixer = Mixer::kDeltaNet;
  }
  if (spec.layers_with(Mixer::kDeltaNet) > 0) spec.delta_net = read_delta_net(config);
  return spec;
}

ModelSpec read_qwen3_5_moe(const Json& config) {
  ModelSpec spec = read_qwen3_5(config);
  for (LayerSpec& layer : spec.layers) layer.has_experts = true;
  spec.experts = read_experts_with_a_gated_one(config, /*normalizes=*/true);
  return spec;
}

ModelSpec read_qwen3_next(const Json& config) {
  ModelSpec spec = read_qwen3_5(config);
  spec.delta_net.fused_by_key_head = true;
  choose_sparse_layers(config, spec);
  if (spec.layers_with_experts() > 0)
    spec.experts = read_experts_with_a_gated_one(config, member_or(config, "norm_topk_prob", true));
  return spec;
}

}  // namespace onefold
