#include "model/spec.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/error.h"

namespace onefold {
namespace {

constexpr std::string_view kPlainRoot = "model.";
constexpr std::string_view kClassifier = "ForSequenceClassification";

// What a family's config leaves unsaid.
struct Family {
  std::string_view name;
  std::string_view class_name;    // in transformers
  int64_t default_head_size = 0;  // 0 for hidden / heads
  bool has_experts = false;
  bool is_hybrid = false;
};

constexpr auto kFamilies = std::to_array<Family>({
    {.name = "llama", .class_name = "Llama"},
    {.name = "qwen2", .class_name = "Qwen2"},
    {.name = "qwen3", .class_name = "Qwen3", .default_head_size = 128},
    {.name = "qwen3_moe", .class_name = "Qwen3Moe", .has_experts = true},
    {.name = "qwen3_5", .class_name = "Qwen3_5", .default_head_size = 256, .is_hybrid = true},
    {.name = "qwen3_5_moe",
     .class_name = "Qwen3_5Moe",
     .default_head_size = 256,
     .has_experts = true,
     .is_hybrid = true},
});

const Family& family_of(const Json& config) {
  const auto type = member_or<std::string>(config, "model_type", "");
  std::vector<std::string> names;
  for (const Family& family : kFamilies) {
    names.emplace_back(family.name);
    if (type == family.name || (family.is_hybrid && type == names.back() + "_text")) return family;
  }
  refuse(R"(the model_type "{}" is not supported; use one of {})", type, joined(names, ", "));
}

int64_t size_at(const Json& config, const std::string& key, int64_t fallback = 0) {
  const Json& value = member(config, key);
  if (value.is_null() && fallback > 0) return fallback;
  if (!value.is_number_integer() || value.get<int64_t>() <= 0) {
    refuse(R"("{}" is {}; it must be a positive integer)", key, value.is_null() ? "missing" : to_text(value));
  }
  return value;
}

void require(const Json& config, const std::string& key, const Json& supported) {
  const Json& value = member(config, key);
  if (!value.is_null() && value != supported) {
    refuse(R"("{}" is {}; Onefold supports only {})", key, to_text(value), to_text(supported));
  }
}

// Slows long wavelengths by `factor`, keeps short ones, and blends between the two.
float llama3_frequency(float frequency, const Json& rope) {
  const double low = rope.at("low_freq_factor");
  const double high = rope.at("high_freq_factor");
  const double turns =
      rope.at("original_max_position_embeddings").get<double>() * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
  return static_cast<float>(frequency * (kept + ((1 - kept) / rope.at("factor").get<double>())));
}

const Json& rope_of(const Json& config) {
  return member(config, member(config, "rope_scaling").is_object() ? "rope_scaling" : "rope_parameters");
}

std::string rope_type_of(const Json& rope) {
  return member_or(rope, "rope_type", member_or<std::string>(rope, "type", "default"));
}

std::vector<float> rotary_frequencies_of(const Json& config, const Family& family, int64_t head_size) {
  const Json& rope = rope_of(config);
  const std::string share = "partial_rotary_factor";
  int64_t turning = head_size;
  if (family.is_hybrid) {
    turning = static_cast<int64_t>(static_cast<double>(head_size) *
                                   member_or(rope, share, member_or(config, share, 0.25)));
  } else {
    require(config, share, 1);
    require(rope, share, 1);
  }
  if (turning % 2 != 0 || turning < 2 || turning > head_size) {
    refuse("{} of a head's {} dimensions are rotary; that must be an even number of them", turning,
           head_size);
  }
  const std::string type = rope_type_of(rope);
  if (type != "default" && type != "llama3" && type != "linear") {
    refuse(R"(the RoPE type "{}" is not supported; Onefold has default, linear and llama3)", type);
  }
  const float theta = member_or(rope, "rope_theta", member_or(config, "rope_theta", 10000.0F));
  std::vector<float> frequencies;
  for (int64_t i = 0; i < turning; i += 2) {
    // In fp32, as transformers does it: at late positions the last bit shows.
    float frequency = 1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(turning));
    if (type == "llama3") frequency = llama3_frequency(frequency, rope);
    if (type == "linear") frequency /= rope.at("factor").get<float>();
    if (!std::isfinite(frequency) || frequency <= 0)
      refuse(R"(RoPE's frequencies come out as {}; "rope_theta" and any "factor" must be positive)",
             frequency);
    frequencies.push_back(frequency);
  }
  return frequencies;
}

void check_features(const Json& config) {
  require(config, "hidden_act", "silu");
  require(config, "attention_dropout", 0);
  require(config, "is_causal", true);
  require(config, "use_sliding_window", false);
  require(config, "attn_output_gate", true);
  if (!member(config, "quantization_config").is_null())
    refuse("the model is quantised; use its unquantised release");
}

Mixer mixer_of(const Json& config, const Family& family, int64_t layer) {
  const Json& types = member(config, "layer_types");
  if (layer >= std::ssize(types)) {
    if (!family.is_hybrid) return Mixer::kAttention;
    if (!types.is_null()) refuse(R"("layer_types" has no entry for layer {}; it needs one per layer)", layer);
    return (layer + 1) % size_at(config, "full_attention_interval", 4) == 0 ? Mixer::kAttention
                                                                            : Mixer::kDeltaNet;
  }
  if (types[layer] == "full_attention") return Mixer::kAttention;
  if (types[layer] == "linear_attention" && family.is_hybrid) return Mixer::kDeltaNet;
  refuse(R"("layer_types" holds {}; Onefold supports only "full_attention"{})", to_text(types[layer]),
         family.is_hybrid ? R"( and "linear_attention")" : "");
}

bool has_experts(const Json& config, const Family& family, int64_t layer) {
  if (!family.has_experts || family.is_hybrid) return family.has_experts;
  const auto dense = member_or(config, "mlp_only_layers", std::vector<int64_t>());
  return std::ranges::count(dense, layer) == 0 &&
         (layer + 1) % size_at(config, "decoder_sparse_step", 1) == 0;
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

ExpertsSpec read_experts(const Json& config, const Family& family) {
  const ExpertsSpec sizes{
      .count = size_at(config, config.contains("num_local_experts") ? "num_local_experts" : "num_experts"),
      .per_token = size_at(config, "num_experts_per_tok"),
      .width = size_at(config, "moe_intermediate_size"),
      .shared_width = family.is_hybrid ? size_at(config, "shared_expert_intermediate_size") : 0,
      .normalizes_weights = family.is_hybrid || member_or(config, "norm_topk_prob", false)};
  if (sizes.per_token > sizes.count) {
    refuse(R"("num_experts_per_tok" is {}; it cannot exceed the {} experts)", sizes.per_token, sizes.count);
  }
  if (!std::in_range<uint16_t>(sizes.count))
    refuse("{} experts are too many; the limit is 65535", sizes.count);
  return sizes;
}

void read_layers(const Json& config, const Family& family, ModelSpec& spec) {
  constexpr int64_t kMostLayers = 4096;
  const int64_t layers = size_at(config, "num_hidden_layers");
  if (layers > kMostLayers) refuse(R"("num_hidden_layers" is {}; the limit is {})", layers, kMostLayers);
  for (int64_t layer = 0; layer < layers; ++layer) {
    const Mixer mixer = mixer_of(config, family, layer);
    spec.layers.push_back(
        {mixer, has_experts(config, family, layer), spec.layers_with(mixer), spec.layers_with_experts()});
  }
  if (spec.layers_with(Mixer::kDeltaNet) > 0) spec.delta_net = read_delta_net(config);
  if (spec.layers_with_experts() > 0) spec.experts = read_experts(config, family);
  if (spec.layers_with_experts() < std::ssize(spec.layers))
    spec.feed_forward = size_at(config, "intermediate_size");
}

bool is_reward_model(const Json& config) {
  const auto classes = member_or(config, "architectures", std::vector<std::string>());
  if (classes.empty() || !classes.front().ends_with(kClassifier)) return false;
  const Json& names = member(config, "id2label");
  const int64_t labels = names.empty() ? size_at(config, "num_labels", 2) : std::ssize(names);
  if (labels != 1) refuse("the model is a classifier with {} labels; a reward model has one", labels);
  return true;
}

ModelSpec read_spec(const Json& outer) {
  const Family& family = family_of(outer);
  ModelSpec spec{.family = std::string(family.name)};
  spec.is_part_of_multimodal = family.is_hybrid && member(outer, "text_config").is_object();
  const Json& config = spec.is_part_of_multimodal ? outer["text_config"] : outer;
  check_features(outer);
  check_features(config);

  read_layers(config, family, spec);
  spec.hidden = size_at(config, "hidden_size");
  spec.heads = size_at(config, "num_attention_heads");
  spec.kv_heads = size_at(config, "num_key_value_heads", spec.heads);
  spec.head_size = size_at(
      config, "head_dim", family.default_head_size > 0 ? family.default_head_size : spec.hidden / spec.heads);
  spec.vocabulary = size_at(config, "vocab_size");
  spec.max_positions = size_at(config, "max_position_embeddings", spec.family == "llama" ? 2048 : 32768);
  // Linear scaling stretches the context, and a config gives its length before that.
  if (const Json& rope = rope_of(config); rope_type_of(rope) == "linear")
    spec.max_positions = std::llround(static_cast<double>(spec.max_positions) *
                                      std::clamp(rope.at("factor").get<double>(), 1.0, 1e6));
  spec.norm_epsilon = member_or(config, "rms_norm_eps", 1e-6);
  spec.initializer_range = member_or(config, "initializer_range", 0.02);
  spec.tied_head = member_or(outer, "tie_word_embeddings", member_or(config, "tie_word_embeddings", false));
  spec.is_reward_model = is_reward_model(outer);
  spec.tied_head &= !spec.is_reward_model;
  spec.output_bias = spec.family != "qwen2" && member_or(config, "attention_bias", false);
  spec.qkv_bias = spec.family == "qwen2" || spec.output_bias;
  spec.feed_forward_bias = spec.family == "llama" && member_or(config, "mlp_bias", false);
  spec.query_key_norm = spec.family.starts_with("qwen3");
  spec.gated_attention = spec.zero_centered_norms = family.is_hybrid;
  spec.rotary_frequencies = rotary_frequencies_of(config, family, spec.head_size);
  if (spec.heads % spec.kv_heads != 0) {
    refuse(R"("num_key_value_heads" is {}; it must divide the {} attention heads)", spec.kv_heads,
           spec.heads);
  }
  return spec;
}

}  // namespace

ModelSpec ModelSpec::from_config(const Json& config, const std::string& source) {
  try {
    return read_spec(config);
  } catch (const Refusal& error) {
    refuse("{}: {}", source, error.what());
  } catch (const Json::exception& error) {
    refuse("{}: {}; fix the config", source, reason_of(error));
  }
}

Json as_reward_model(Json config, const Json& padding_token) {
  const bool is_text_half = member_or<std::string>(config, "model_type", "").ends_with("_text");
  config["architectures"] = {
      formatted("{}{}{}", family_of(config).class_name, is_text_half ? "Text" : "", kClassifier)};
  config["id2label"] = {{"0", "LABEL_0"}};
  config["label2id"] = {{"LABEL_0", 0}};
  config["pad_token_id"] = padding_token;
  if (member(config, "text_config").is_object()) config["text_config"]["pad_token_id"] = padding_token;
  return config;
}

std::string with_language_model_root(const std::string& name) {
  return name.starts_with(kPlainRoot) ? std::string(kLanguageModelRoot) + name.substr(kPlainRoot.size())
                                      : name;
}

std::string with_plain_root(const std::string& name) {
  return name.starts_with(kLanguageModelRoot)
             ? std::string(kPlainRoot) + name.substr(kLanguageModelRoot.size())
             : name;
}

}  // namespace onefold
