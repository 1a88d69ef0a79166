#include "model/spec.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "model/families/readers.h"

namespace onefold {
namespace {

constexpr std::string_view kPlainRoot = "model.";
constexpr std::string_view kClassifier = "ForSequenceClassification";

struct Family {
  std::string_view name;
  std::string_view class_name;  // in transformers
  ModelSpec (*read)(const Json& config);
  bool is_multimodal = false;  // its decoder's config may be the "text_config" of another
};

constexpr auto kFamilies = std::to_array<Family>({
    {"llama", "Llama", read_llama},
    {"mistral", "Mistral", read_mistral},
    {"qwen2", "Qwen2", read_qwen2},
    {"qwen3", "Qwen3", read_qwen3},
    {"qwen3_moe", "Qwen3Moe", read_qwen3_moe},
    {"qwen3_next", "Qwen3Next", read_qwen3_next},
    {"qwen3_5", "Qwen3_5", read_qwen3_5, /*is_multimodal=*/true},
    {"qwen3_5_moe", "Qwen3_5Moe", read_qwen3_5_moe, /*is_multimodal=*/true},
    {"qwen3_vl", "Qwen3VL", read_qwen3_vl, /*is_multimodal=*/true},
    {"qwen3_vl_moe", "Qwen3VLMoe", read_qwen3_vl_moe, /*is_multimodal=*/true},
    {"glm4_moe", "Glm4Moe", read_glm4_moe},
    {"glm4_moe_lite", "Glm4MoeLite", read_glm4_moe_lite},
    {"deepseek_v3", "DeepseekV3", read_deepseek_v3},
});

// With these, other architectures and models with code of their own change the maths.
constexpr std::array kForeignKeys{"alibi",
                                  "attention_chunk_size",
                                  "attention_multiplier",
                                  "attention_sinks",
                                  "attn_logit_softcapping",
                                  "clip_qkv",
                                  "dim_model_base",
                                  "embedding_multiplier",
                                  "final_logit_softcapping",
                                  "index_topk",
                                  "logit_scale",
                                  "logits_scaling",
                                  "no_rope_layers",
                                  "parallel_attn",
                                  "query_pre_attn_scalar",
                                  "residual_multiplier",
                                  "rope_ratio",
                                  "scale_depth",
                                  "scale_emb",
                                  "sliding_window_pattern",
                                  "swiglu_limit",
                                  "use_parallel_residual"};

const Family& family_of(const Json& config) {
  const auto type = member_or<std::string>(config, "model_type", "");
  std::vector<std::string> names;
  for (const Family& family : kFamilies) {
    names.emplace_back(family.name);
    if (type == family.name || (family.is_multimodal && type == names.back() + "_text")) return family;
  }
  refuse(R"(the model_type "{}" is not supported; use one of {})", type, joined(names, ", "));
}

void check_features(const Json& config) {
  require(config, "hidden_act", "silu");
  require(config, "attention_dropout", 0);
  require(config, "is_causal", true);
  require(config, "attn_output_gate", true);
  for (const char* key : kForeignKeys) {
    if (const Json& value = member(config, key); !value.is_null() && value != false)
      refuse(R"("{}" is {:.60}, which Onefold does not implement; remove it if the model does not use it)",
             key, to_text(value));
  }
}

void check_layer_types(const Json& config, const ModelSpec& spec) {
  const Json& types = member(config, "layer_types");
  for (size_t i = 0; i < std::min(types.size(), spec.layers.size()); ++i) {
    const LayerSpec& layer = spec.layers[i];
    const char* attention = layer.attention.window > 0 ? "sliding_attention" : "full_attention";
    if (const char* type = layer.mixer == Mixer::kDeltaNet ? "linear_attention" : attention;
        types[i] != type) {
      refuse(
          R"("layer_types" holds {} for layer {}; with the rest of this config, Onefold supports only "{}")",
          to_text(types[i]), i, type);
    }
  }
}

void number_layers(ModelSpec& spec) {
  std::array<int64_t, 2> by_mixer{};
  for (int64_t with_experts = 0; LayerSpec& layer : spec.layers) {
    layer.mixer_index = by_mixer.at(static_cast<size_t>(layer.mixer))++;
    layer.experts_index = layer.has_experts ? with_experts++ : 0;
  }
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
  const bool is_part = family.is_multimodal && member(outer, "text_config").is_object();
  const Json& config = is_part ? outer["text_config"] : outer;
  check_features(outer);
  check_features(config);

  ModelSpec spec = family.read(config);
  check_layer_types(config, spec);
  number_layers(spec);
  if (spec.layers_with_experts() < std::ssize(spec.layers))
    spec.feed_forward = size_at(config, "intermediate_size");
  spec.family = family.name;
  spec.is_part_of_multimodal = is_part;
  spec.is_reward_model = is_reward_model(outer);
  spec.tied_head = !spec.is_reward_model &&
                   member_or(outer, "tie_word_embeddings", member_or(config, "tie_word_embeddings", false));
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

int64_t ModelSpec::window() const {
  int64_t longest = 0;
  for (const LayerSpec& layer : layers) longest = std::max(longest, layer.attention.window);
  return longest;
}

int64_t ModelSpec::sliding_layers() const {
  return std::ranges::count_if(layers, [](const LayerSpec& layer) { return layer.attention.window > 0; });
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
  return name.starts_with(kPlainRoot) && !is_of_vision(name)
             ? std::string(kLanguageModelRoot) + name.substr(kPlainRoot.size())
             : name;
}

std::string with_plain_root(const std::string& name) {
  return name.starts_with(kLanguageModelRoot)
             ? std::string(kPlainRoot) + name.substr(kLanguageModelRoot.size())
             : name;
}

}  // namespace onefold
