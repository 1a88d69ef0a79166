#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace onefold {

struct DeltaNetSpec {
  bool operator==(const DeltaNetSpec&) const = default;
  int64_t key_width() const { return key_heads * key_size; }
  int64_t value_width() const { return value_heads * value_size; }
  int64_t channels() const { return (2 * key_width()) + value_width(); }

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  int64_t conv_width = 0;
};

struct ExpertsSpec {
  bool operator==(const ExpertsSpec&) const = default;

  int64_t count = 0;
  int64_t per_token = 0;
  int64_t width = 0;
  int64_t shared_width = 0;  // 0 for no shared expert
  bool normalizes_weights = false;
};

enum class Mixer : uint8_t { kAttention, kDeltaNet };

struct LayerSpec {
  bool operator==(const LayerSpec&) const = default;

  Mixer mixer = Mixer::kAttention;
  bool has_experts = false;
  // Its number among the layers with the same mixer, and among those with experts.
  int64_t mixer_index = 0;
  int64_t experts_index = 0;
};

// The architecture of a model. Families differ only in these values.
struct ModelSpec {
  // Refuses what the Decoder would compute wrongly. `source` names the file in messages.
  static ModelSpec from_config(const Json& config, const std::string& source);

  bool operator==(const ModelSpec&) const = default;
  int64_t head_outputs() const { return is_reward_model ? 1 : vocabulary; }
  int64_t layers_with(Mixer mixer) const { return std::ranges::count(layers, mixer, &LayerSpec::mixer); }
  int64_t layers_with_experts() const { return std::ranges::count(layers, true, &LayerSpec::has_experts); }
  // How many experts a token chooses on its way through the model.
  int64_t choices_per_token() const { return layers_with_experts() * experts.per_token; }

  std::string family;
  std::vector<LayerSpec> layers;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t feed_forward = 0;  // 0 where every layer has experts
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  DeltaNetSpec delta_net;
  ExpertsSpec experts;
  double norm_epsilon = 0;
  double initializer_range = 0;
  bool tied_head = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool feed_forward_bias = false;
  bool query_key_norm = false;
  bool gated_attention = false;
  bool zero_centered_norms = false;
  bool is_part_of_multimodal = false;
  bool is_reward_model = false;           // its head gives one score, and no logits
  std::vector<float> rotary_frequencies;  // one per pair of rotated dimensions
};

// The config of a sequence classifier with one label on the same decoder.
Json as_reward_model(Json config, const Json& padding_token);

// Parameters and modules are named from "model.". A multimodal model has them under this root instead.
constexpr std::string_view kLanguageModelRoot = "model.language_model.";
std::string with_language_model_root(const std::string& name);
std::string with_plain_root(const std::string& name);

}  // namespace onefold
