#pragma once

#include "checkpoint/safetensors.h"
#include "model/decoder.h"

namespace onefold {

// A model in Hugging Face's layout: a folder, or a config file alone.
class Pretrained {
 public:
  explicit Pretrained(const fs::path& path);

  const ModelSpec& spec() const { return spec_; }
  // Empty for a config file alone.
  const fs::path& folder() const { return folder_; }
  bool has_tokenizer() const { return !folder_.empty() && fs::exists(folder_ / "tokenizer.json"); }
  // The end tokens of config.json and generation_config.json.
  TokenIds end_tokens() const;

  TensorFiles open_weights() const;
  // Fills the base parameters. Refuses a missing tensor, a wrong shape, or a tensor that would be ignored.
  // Returns the names of tensors that lie outside the decoder, which an export carries over.
  std::vector<std::string> load_into(const Decoder& model) const;

  // The config, with `dtype` where one is given, the generation config and the tokenizer.
  void write_side_files(const fs::path& destination, std::optional<DType> dtype) const;
  void write_tokenizer_files(const fs::path& destination) const;

 private:
  fs::path folder_;
  fs::path config_path_;
  Json config_;
  ModelSpec spec_;
};

// Refuses, naming `source`, unless the tensor is there, as floating point of this shape.
Tensor read_checked(const TensorFiles& files, const std::string& name, const Shape& shape,
                    const fs::path& source);

constexpr int64_t kShardBytes = 5'000'000'000;

// model.safetensors, or shards and their index.
void write_model_weights(const fs::path& folder, const std::vector<TensorSource>& tensors,
                         int64_t shard_bytes = kShardBytes);

}  // namespace onefold
