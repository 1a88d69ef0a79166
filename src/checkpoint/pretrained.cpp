#include "checkpoint/pretrained.h"

#include <array>

#include "base/error.h"
#include "checkpoint/fp8.h"
#include "device/backend.h"
#include "model/families/rope.h"
#include "model/families/vision.h"

namespace onefold {
namespace {

constexpr const char* kConfigFile = "config.json";
constexpr std::array kOtherConfigFiles{kGenerationConfigFile, "preprocessor_config.json",
                                       "video_preprocessor_config.json", "processor_config.json"};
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
      fp8_block_(take_fp8_block(config_, config_path_)) {
  read_spec();
}

void Pretrained::read_spec() {
  const std::optional<VisionSpec> tower = spec_.vision;
  spec_ = ModelSpec::from_config(config_, config_path_.string());
  spec_.vision = tower;
  if (context_ > spec_.max_positions) {
    refuse("--max-model-len {} is beyond the model's context of {} tokens; lower it, or {}",
           context_.value_or(0), spec_.max_positions,
           rope_override_.is_null() ? "add --rope-scaling yarn" : R"(raise the "factor" of --rope-scaling)");
  }
  spec_.max_positions = context_.value_or(spec_.max_positions);
}

void Pretrained::set_context(const std::string& rope_scaling, std::optional<int64_t> tokens) {
  if (!rope_scaling.empty()) {
    Json& of_decoder = spec_.is_part_of_multimodal ? config_["text_config"] : config_;
    rope_override_ = resolve_rope_scaling(rope_scaling, of_decoder, spec_.max_positions, tokens);
    if (!rope_override_.is_null()) apply_rope_scaling(rope_override_, tokens, of_decoder);
  }
  context_ = tokens;
  read_spec();
}

void Pretrained::add_score_head(std::optional<TokenId> padding) {
  config_ = as_reward_model(config_, or_null(padding));
  read_spec();
  has_new_score_head_ = true;
}

std::optional<TokenId> Pretrained::padding_token() const {
  for (const Json* config : {&member(config_, "text_config"), &config_}) {
    if (const Json& token = member(*config, "pad_token_id"); token.is_number_integer())
      return token.get<TokenId>();
  }
  return std::nullopt;
}

TokenIds Pretrained::end_tokens() const {
  TokenIds tokens;
  const auto collect = [&](const Json& config) {
    for (const Json& token : member(config, "eos_token_id")) {  // a number iterates as itself
      if (token.is_number_integer()) tokens.push_back(token);
    }
  };
  collect(config_);
  collect(member(config_, "text_config"));
  if (!folder_.empty() && fs::exists(folder_ / kGenerationConfigFile)) {
    collect(read_json_object(folder_ / kGenerationConfigFile));
  }
  return tokens;
}

// Without that file transformers takes the token ids from config.json, and with it from there alone.
Json Pretrained::generation_config_stopping_on(const std::set<TokenId>& tokens) const {
  Json generation = Json::object();
  if (!folder_.empty() && fs::exists(folder_ / kGenerationConfigFile)) {
    generation = read_json_object(folder_ / kGenerationConfigFile);
  } else {
    const Json& text_config = spec_.is_part_of_multimodal ? config_["text_config"] : config_;
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      if (!member(text_config, key).is_null()) generation[key] = text_config[key];
    }
  }
  const Json& stated = member(generation, "eos_token_id");
  Json::array_t ends(stated.begin(), stated.end());  // a number iterates as itself
  std::ranges::copy_if(tokens, std::back_inserter(ends),
                       [&](TokenId token) { return std::ranges::count(stated, Json(token)) == 0; });
  if (ends.size() == stated.size()) return {};
  generation["eos_token_id"] = ends;
  // With it, transformers may make the config anew from config.json.
  generation.erase("_from_model_config");
  return generation;
}

Json Pretrained::preprocessor() const {
  const auto read = [&](const char* name) {
    return !folder_.empty() && fs::exists(folder_ / name) ? read_json_object(folder_ / name) : Json();
  };
  const Json nested = member(read("processor_config.json"), "image_processor");
  return nested.is_object() ? nested : read("preprocessor_config.json");
}

VisionSpec Pretrained::vision() const try {
  if (!spec_.is_part_of_multimodal || !member(config_, "vision_config").is_object())
    refuse("the model reads only text");
  const Json settings = preprocessor();
  return read_vision(config_, settings.is_null() ? usual_preprocessor() : settings, spec_);
} catch (const Json::exception& error) {
  refuse("the model's config for images is wrong ({})", reason_of(error));
}

void Pretrained::add_tower(bool trains_blocks, bool trains_mergers) {
  VisionSpec& tower = spec_.vision.emplace(vision());
  tower.trains_blocks = trains_blocks;
  tower.trains_mergers = trains_mergers;
}

TensorFiles Pretrained::open_weights() const {
  if (folder_.empty())
    refuse("{} is a config with no weights; pass its folder, or --random-init", config_path_.string());
  TensorFiles files;
  if (fs::exists(folder_ / kModelWeightsFile)) {
    files.open(folder_ / kModelWeightsFile);
  } else if (fs::exists(folder_ / kModelIndexFile)) {
    for (const std::string& name : shard_names(folder_ / kModelIndexFile)) files.open(folder_ / name);
  } else {
    refuse("{} has no {}; save the model as safetensors (pickles are never loaded), or pass --random-init",
           folder_.string(), kModelWeightsFile);
  }
  return dequantized(std::move(files), fp8_block_, folder_);
}

void Pretrained::write_side_files(const fs::path& destination, std::optional<DType> dtype) const {
  Json config = config_;
  const auto set_dtype = [&](Json& section) {
    if (section.contains("torch_dtype")) section["torch_dtype"] = dtype_name(*dtype);
    section["dtype"] = dtype_name(*dtype);
  };
  if (dtype) set_dtype(config);
  if (dtype && spec_.is_part_of_multimodal) set_dtype(config["text_config"]);
  config.erase("auto_map");  // it names Python files, which are not copied
  make_directories(destination);
  write_json(destination / kConfigFile, config);
  if (folder_.empty()) return;
  for (const char* name : kOtherConfigFiles) copy_if_present(folder_ / name, destination / name);
  write_tokenizer_files(destination);
}

void Pretrained::write_tokenizer_files(const fs::path& destination) const {
  if (folder_.empty()) return;
  for (const char* name : kTokenizerFiles) copy_if_present(folder_ / name, destination / name);
}

}  // namespace onefold
