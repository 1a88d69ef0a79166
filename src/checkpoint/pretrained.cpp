#include "checkpoint/pretrained.h"

#include <array>
#include <set>

#include "base/error.h"
#include "device/backend.h"

namespace onefold {
namespace {

constexpr const char* kConfigFile = "config.json";
constexpr const char* kGenerationConfigFile = "generation_config.json";
constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr std::array kTokenizerFiles{"tokenizer.json",
                                     "tokenizer_config.json",
                                     "special_tokens_map.json",
                                     "added_tokens.json",
                                     "tokenizer.model",
                                     "vocab.json",
                                     "merges.txt",
                                     "chat_template.jinja",
                                     "chat_template.json",
                                     "additional_chat_templates"};

fs::path config_path_of(const fs::path& path) {
  if (!fs::is_directory(path)) return path;
  if (fs::exists(path / kConfigFile)) return path / kConfigFile;
  if (fs::exists(path / "adapter_config.json")) {
    refuse("{} is an adapter; pass it as --adapter, and its base as --model", path.string());
  }
  if (fs::exists(path / "manifest.json")) {
    refuse("{0} is a training checkpoint; make a model of it with: onefold export --load {0}", path.string());
  }
  refuse("{} has no config.json; pass a Hugging Face model folder{}", path.string(),
         fs::exists(path / "final") ? ", such as " + (path / "final").string() : "");
}

// By content: the hub's cache holds read-only files behind links.
void copy_if_present(const fs::path& from, const fs::path& to) {
  if (fs::is_directory(from)) {
    make_directories(to);
    for (const auto& entry : fs::directory_iterator(from))
      copy_if_present(entry, to / entry.path().filename());
  } else if (fs::exists(from)) {
    File(to, File::Mode::kCreate).write(read_file(from));
  }
}

std::set<std::string> shard_names(const fs::path& index_path) {
  const Json index = read_json_object(index_path);
  std::set<std::string> names;
  for (const Json& name : member(index, "weight_map")) {
    if (!name.is_string() || name.get<std::string>().find('/') != std::string::npos) {
      refuse("{} names {}, which is no file in its folder; fix the index", index_path.string(),
             to_text(name));
    }
    names.insert(name.get<std::string>());
  }
  return names;
}

}  // namespace

Pretrained::Pretrained(const fs::path& path)
    : folder_(fs::is_directory(path) ? path : fs::path()),
      config_path_(config_path_of(path)),
      config_(read_json_object(config_path_)),
      spec_(ModelSpec::from_config(config_, config_path_.string())) {}

TokenIds Pretrained::end_tokens() const {
  TokenIds tokens;
  const auto collect = [&](const Json& config) {
    for (const Json& token : member(config, "eos_token_id")) {  // a number iterates as itself
      if (token.is_number_integer()) tokens.push_back(token);
    }
  };
  collect(config_);
  if (!folder_.empty() && fs::exists(folder_ / kGenerationConfigFile)) {
    collect(read_json_object(folder_ / kGenerationConfigFile));
  }
  return tokens;
}

TensorFiles Pretrained::open_weights() const {
  if (folder_.empty())
    refuse("{} is a config with no weights; pass its folder, or --random-init", config_path_.string());
  TensorFiles files;
  if (fs::exists(folder_ / kWeightsFile)) {
    files.open(folder_ / kWeightsFile);
  } else if (fs::exists(folder_ / kIndexFile)) {
    for (const std::string& name : shard_names(folder_ / kIndexFile)) files.open(folder_ / name);
  } else {
    refuse("{} has no {}; save the model as safetensors (pickles are never loaded), or pass --random-init",
           folder_.string(), kWeightsFile);
  }
  return files;
}

std::vector<std::string> Pretrained::load_into(const Decoder& model) const {
  const TensorFiles files = open_weights();
  const std::vector<std::string> names = files.names();
  std::set<std::string> unused(names.begin(), names.end());
  for (const Parameter* parameter : model.parameters().of_kind(ParameterKind::kBase)) {
    // Of two tied tensors, some writers keep the head.
    const bool stored_as_head = spec_.tied_head && parameter->name == kEmbeddingName &&
                                !files.contains(kEmbeddingName) && files.contains(kHeadName);
    const std::string name = stored_as_head ? kHeadName : parameter->name;
    model.parameters().load(*parameter, read_checked(files, name, parameter->shape, folder_));
    unused.erase(name);
  }
  if (unused.erase(kHeadName) > 0 && !files.read(kHeadName).equal(files.read(kEmbeddingName))) {
    refuse(
        R"({}: {} differs from the embedding that the config ties it to; set "tie_word_embeddings" to false)",
        folder_.string(), kHeadName);
  }
  std::erase_if(unused, [](const std::string& name) { return name.ends_with(".rotary_emb.inv_freq"); });
  for (const std::string& name : unused) {
    if (name.starts_with("model.layers.")) {
      refuse("{} holds {}, which its config has no place for; make the two agree", folder_.string(), name);
    }
  }
  return {unused.begin(), unused.end()};
}

void Pretrained::write_side_files(const fs::path& destination, std::optional<DType> dtype) const {
  Json config = config_;
  if (dtype) {
    if (config.contains("torch_dtype")) config["torch_dtype"] = dtype_name(*dtype);
    config["dtype"] = dtype_name(*dtype);
  }
  make_directories(destination);
  write_json(destination / kConfigFile, config);
  if (!folder_.empty()) copy_if_present(folder_ / kGenerationConfigFile, destination / kGenerationConfigFile);
  write_tokenizer_files(destination);
}

void Pretrained::write_tokenizer_files(const fs::path& destination) const {
  if (folder_.empty()) return;
  for (const char* name : kTokenizerFiles) copy_if_present(folder_ / name, destination / name);
}

Tensor read_checked(const TensorFiles& files, const std::string& name, const Shape& shape,
                    const fs::path& source) {
  if (!files.contains(name))
    refuse("{} has no tensor {}; check that it is complete and matches its config", source.string(), name);
  const TensorInfo& info = files.info(name);
  if (info.shape != shape || !c10::isFloatingType(info.dtype)) {
    refuse("{}: {} is {} {}, but the model needs floating point {}; check that the weights match the config",
           source.string(), name, dtype_name(info.dtype), shape_text(info.shape), shape_text(shape));
  }
  return files.read(name);
}

void write_model_weights(const fs::path& folder, const std::vector<TensorSource>& tensors,
                         int64_t shard_bytes) {
  std::vector<std::vector<TensorSource>> shards(1);
  int64_t total_bytes = 0;
  int64_t shard_start = 0;
  for (const TensorSource& tensor : tensors) {
    if (!shards.back().empty() && total_bytes + tensor.info.bytes() - shard_start > shard_bytes) {
      shards.emplace_back();
      shard_start = total_bytes;
    }
    shards.back().push_back(tensor);
    total_bytes += tensor.info.bytes();
  }
  if (shards.size() == 1) {
    write_safetensors(folder / kWeightsFile, tensors);
    return;
  }
  Json index{{"metadata", {{"total_size", total_bytes}}}};
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = formatted("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_safetensors(folder / file, shards[i]);
    for (const TensorSource& tensor : shards[i]) index["weight_map"][tensor.name] = file;
  }
  write_json(folder / kIndexFile, index);
}

}  // namespace onefold
