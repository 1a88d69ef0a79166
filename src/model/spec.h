#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "base/numbers.h"
#include "device/sigmoid_rule.h"

namespace onefold {

// All heads' keys and values come from one latent, and their keys end in the same rotary part.
struct LatentSpec {
  bool operator==(const LatentSpec&) const = default;

  int64_t size = 0;
  int64_t query_rank = 0;  // 0 where one projection gives the queries
  int64_t plain_size = 0;  // of a key, without its rotary part
  int64_t rotary_size = 0;
  int64_t value_size = 0;
  double scale = 0;          // of the scores
  bool interleaved = false;  // neighbouring dimensions turn together
};

struct AttentionSpec {
  bool operator==(const AttentionSpec&) const = default;

  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;  // with latents, the larger of a key and a value
  int64_t window = 0;     // the most keys that a query sees; 0 for all
  bool qkv_bias = false;
  bool output_bias = false;
  bool query_key_norm = false;
  bool gated = false;
  std::optional<LatentSpec> latent;
};

struct RotarySpec {
  bool operator==(const RotarySpec&) const = default;

  std::vector<float> frequencies;  // one per pair of rotated dimensions
  double factor = 1;               // of the cosines and sines
};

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
  bool fused_by_key_head = false;  // its inputs come from two projections, and not four
};

struct ExpertsSpec {
  bool operator==(const ExpertsSpec&) const = default;

  int64_t count = 0;
  int64_t per_token = 0;
  int64_t width = 0;
  int64_t shared_width = 0;  // 0 for no shared expert
  bool normalizes_weights = false;
  bool gates_shared = false;
  std::optional<SigmoidRule> sigmoid;  // else the router is a softmax
};

// The tower that turns an image into tokens' embeddings.
struct VisionSpec {
  bool operator==(const VisionSpec&) const = default;
  int64_t head_size() const { return hidden / heads; }
  int64_t patches_per_token() const { return merge * merge; }
  int64_t patch_values() const { return 3 * frames * patch * patch; }
  // The embedding, and what is added after each of the decoder's first layers.
  int64_t outputs() const { return 1 + std::ssize(deepstack); }

  int64_t depth = 0;
  int64_t hidden = 0;
  int64_t feed_forward = 0;
  int64_t heads = 0;
  int64_t patch = 0;   // its side, in pixels
  int64_t merge = 0;   // a token's side, in patches
  int64_t frames = 0;  // a still image is repeated
  int64_t table_side = 0;
  float theta = 0;
  std::vector<int64_t> deepstack;  // the blocks whose outputs are merged too
  // By channel. They normalise a pixel's byte.
  std::vector<float> pixel_scale;
  std::vector<float> pixel_offset;
  TokenId placeholder = 0;
  // For each of the decoder's rotary pairs: whether it turns with the time (0), the row or the column.
  std::vector<int64_t> rotary_axes;
  bool trains_blocks = false;
  bool trains_mergers = false;
};

enum class Mixer : uint8_t { kAttention, kDeltaNet };

struct LayerSpec {
  bool operator==(const LayerSpec&) const = default;

  Mixer mixer = Mixer::kAttention;
  bool has_experts = false;
  // Its number among the layers with the same mixer, and among those with experts.
  int64_t mixer_index = 0;
  int64_t experts_index = 0;
  AttentionSpec attention;
};

// The architecture of a model. Families differ only in these values.
struct ModelSpec {
  // Refuses what the Decoder would compute wrongly. `source` names the file in messages.
  static ModelSpec from_config(const Json& config, const std::string& source);

  bool operator==(const ModelSpec&) const = default;
  int64_t head_outputs() const { return is_reward_model ? 1 : vocabulary; }
  // The layers' attention differs only in whether it has the window.
  const AttentionSpec& attention() const { return layers.front().attention; }
  int64_t window() const;
  int64_t sliding_layers() const;
  int64_t layers_with(Mixer mixer) const { return std::ranges::count(layers, mixer, &LayerSpec::mixer); }
  int64_t layers_with_experts() const { return std::ranges::count(layers, true, &LayerSpec::has_experts); }
  // How many experts a token chooses on its way through the model.
  int64_t choices_per_token() const { return layers_with_experts() * experts.per_token; }

  std::string family;
  std::vector<LayerSpec> layers;
  int64_t hidden = 0;
  int64_t feed_forward = 0;  // 0 where every layer has experts
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  int64_t prediction_layers = 0;  // for speculative decoding; they may follow the others in the files
  RotarySpec rotary;
  DeltaNetSpec delta_net;
  ExpertsSpec experts;
  std::optional<VisionSpec> vision;  // only in a job that has images
  double norm_epsilon = 0;
  double initializer_range = 0;
  bool tied_head = false;
  bool feed_forward_bias = false;
  bool zero_centered_norms = false;
  bool is_part_of_multimodal = false;
  bool is_reward_model = false;  // its head gives one score, and no logits
};

// The config of a sequence classifier with one label on the same decoder.
Json as_reward_model(Json config, const Json& padding_token);

// Parameters and modules are named from "model.". A multimodal model has them under this root instead.
constexpr std::string_view kLanguageModelRoot = "model.language_model.";
// The tower's names are the same everywhere.
constexpr std::string_view kVisionRoot = "model.visual.";
inline bool is_of_vision(std::string_view name) { return name.starts_with(kVisionRoot); }
std::string with_language_model_root(const std::string& name);
std::string with_plain_root(const std::string& name);

}  // namespace onefold
