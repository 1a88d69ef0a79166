#include "model/spec.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace onefold {
namespace {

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

std::vector<float> rotary_frequencies_of(const Json& config, int64_t head_size) {
  const Json& rope =
      member(config, member(config, "rope_scaling").is_object() ? "rope_scaling" : "rope_parameters");
  require(config, "partial_rotary_factor", 1);
  require(rope, "partial_rotary_factor", 1);
  const auto type = member_or(rope, "rope_type", member_or<std::string>(rope, "type", "default"));
  if (type != "default" && type != "llama3" && type != "linear") {
    refuse(R"(the RoPE type "{}" is not supported; Onefold has default, linear and llama3)", type);
  }
  const float theta = member_or(rope, "rope_theta", member_or(config, "rope_theta", 10000.0F));
  std::vector<float> frequencies;
  for (int64_t i = 0; i < head_size; i += 2) {
    // In fp32, as transformers does it: at late positions the last bit shows.
    float frequency = 1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(head_size));
    if (type == "llama3") frequency = llama3_frequency(frequency, rope);
    if (type == "linear") frequency /= rope.at("factor").get<float>();
    frequencies.push_back(frequency);
  }
  return frequencies;
}

void check_features(const Json& config) {
  require(config, "hidden_act", "silu");
  require(config, "attention_dropout", 0);
  require(config, "use_sliding_window", false);
  for (const Json& type : member(config, "layer_types")) {
    if (type != "full_attention")
      refuse(R"("layer_types" holds {}; Onefold supports only "full_attention")", to_text(type));
  }
  if (!member(config, "quantization_config").is_null())
    refuse("the model is quantised; use its unquantised release");
}

ModelSpec read_spec(const Json& config) {
  ModelSpec spec;
  spec.family = member_or<std::string>(config, "model_type", "");
  if (spec.family != "llama" && spec.family != "qwen2" && spec.family != "qwen3") {
    refuse(R"(the model_type "{}" is not supported; use a llama, qwen2 or qwen3 model)", spec.family);
  }
  check_features(config);
  spec.layers = size_at(config, "num_hidden_layers");
  spec.hidden = size_at(config, "hidden_size");
  spec.heads = size_at(config, "num_attention_heads");
  spec.kv_heads = size_at(config, "num_key_value_heads", spec.heads);
  spec.head_size = size_at(config, "head_dim", spec.family == "qwen3" ? 128 : spec.hidden / spec.heads);
  spec.feed_forward = size_at(config, "intermediate_size");
  spec.vocabulary = size_at(config, "vocab_size");
  spec.max_positions = size_at(config, "max_position_embeddings", spec.family == "llama" ? 2048 : 32768);
  spec.norm_epsilon = member_or(config, "rms_norm_eps", 1e-6);
  spec.initializer_range = member_or(config, "initializer_range", 0.02);
  spec.tied_head = member_or(config, "tie_word_embeddings", false);
  spec.output_bias = spec.family != "qwen2" && member_or(config, "attention_bias", false);
  spec.qkv_bias = spec.family == "qwen2" || spec.output_bias;
  spec.feed_forward_bias = spec.family == "llama" && member_or(config, "mlp_bias", false);
  spec.query_key_norm = spec.family == "qwen3";
  spec.rotary_frequencies = rotary_frequencies_of(config, spec.head_size);

  if (spec.heads % spec.kv_heads != 0) {
    refuse(R"("num_key_value_heads" is {}; it must divide the {} attention heads)", spec.kv_heads,
           spec.heads);
  }
  if (spec.head_size % 2 != 0)
    refuse("the head size is {}; rotary embeddings need an even one", spec.head_size);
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

}  // namespace onefold
