#pragma once

#include <set>

#include "checkpoint/safetensors.h"
#include "model/decoder.h"

namespace onefold {

constexpr const char* kGenerationConfigFile = "generation_config.json";
constexpr const char* kModelWeightsFile = "model.safetensors";
constexpr const char* kModelIndexFile = "model.safetensors.index.json";

// A model in Hugging Face's layout: a folder, or a config file alone.
class Pretrained {
 public:
  explicit Pretrained(const fs::path& path);

  const ModelSpec& spec() const { return spec_; }
  const Json& config() const { return config_; }
  // Empty for a config file alone.
  const fs::path& folder() const { return folder_; }
  bool has_tokenizer() const { return !folder_.empty() && fs::exists(folder_ / "tokenizer.json"); }
  // The end tokens of config.json and generation_config.json.
  TokenIds end_tokens() const;

  // For --rope-scaling, which may be empty, and --max-model-len. Only with a scaling does the config change.
  void set_context(const std::string& rope_scaling, std::optional<int64_t> tokens);
  // What that has put into the config, or null.
  const Json& rope_override() const { return rope_override_; }

  // From now on it is a reward model, whose score starts from random values.
  void add_score_head(std::optional<TokenId> padding);
  bool has_new_score_head() const { return has_new_score_head_; }
  // A reward model scores the last token that is not this one.
  std::optional<TokenId> padding_token() const;

  // The image processor's config, or null.
  Json preprocessor() const;
  // Refuses a model that has no tower. Without a preprocessor() it takes the usual one.
  VisionSpec vision() const;
  // From now on the spec has it.
  void add_tower(bool trains_blocks, bool trains_mergers);

  TensorFiles open_weights() const;

  // The config, with `dtype` where one is given, the tokenizer, and the configs for generation and images.
  void write_side_files(const fs::path& destination, std::optional<DType> dtype) const;
  void write_tokenizer_files(const fs::path& destination) const;
  // The config for generation, if it must also stop on some of these. Null if the model's own does.
  Json generation_config_stopping_on(const std::set<TokenId>& tokens) const;

 private:
  void read_spec();

  fs::path folder_;
  fs::path config_path_;
  Json config_;
  Shape fp8_block_;
  Json rope_override_;
  std::optional<int64_t> context_;
  ModelSpec spec_;
  bool has_new_score_head_ = false;
};

}  // namespace onefold
