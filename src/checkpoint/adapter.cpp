#include "checkpoint/adapter.h"

#include <array>

#include "base/error.h"
#include "checkpoint/pretrained_weights.h"

namespace onefold {
namespace {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr std::string_view kKeyPrefix = "base_model.model.";

// Those that we honour, and those that cannot change what the saved tensors compute. Any other must be off.
constexpr std::array kUnderstoodKeys{"peft_type",
                                     "r",
                                     "lora_alpha",
                                     "lora_dropout",
                                     "use_rslora",
                                     "init_lora_weights",
                                     "target_modules",
                                     "exclude_modules",
                                     "layers_to_transform",
                                     "layers_pattern",
                                     "bias",
                                     "task_type",
                                     "auto_mapping",
                                     "peft_version",
                                     "base_model_name_or_path",
                                     "revision",
                                     "inference_mode",
                                     "runtime_config",
                                     "megatron_core",
                                     "qalora_group_size",
                                     "eva_config",
                                     "ensure_weight_tying",
                                     "lora_dtype",
                                     "lorap_lr_ratio",
                                     "lorap_emb_lr"};
// The others, such as PiSSA and OLoRA, take their starting values out of the base.
constexpr std::array kPlainStarts{"null", "true", "false", "gaussian", "eva", "orthogonal"};

// By the path in the base's own architecture: a server that finds another ignores the adapter silently.
std::string path_in(const ModelSpec& base, const std::string& name) {
  return base.is_part_of_multimodal ? with_language_model_root(with_plain_root(name)) : with_plain_root(name);
}

void check_supported(const Json& config, const fs::path& path, const ModelSpec& base) {
  if (member(config, "peft_type") != "LORA") {
    refuse("{}: the peft_type is {}; only LORA adapters are supported", path.string(),
           to_text(member(config, "peft_type")));
  }
  const std::string start = lowercased(to_plain_text(member(config, "init_lora_weights")));
  for (const auto& [key, value] : config.items()) {
    const bool is_understood = key == "init_lora_weights" ? std::ranges::count(kPlainStarts, start) > 0
                                                          : std::ranges::count(kUnderstoodKeys, key) > 0;
    const bool is_score_head = key == "modules_to_save" && base.is_reward_model;
    if (is_understood || is_score_head || value.empty() || value == false) continue;
    refuse(
        R"({}: "{}" is not supported as {:.60}; merge the adapter with PEFT and pass the result as --model)",
        path.string(), key, to_text(value));
  }
  if (!member(config, "r").is_number_integer() || config["r"] <= 0 ||
      !member(config, "lora_alpha").is_number()) {
    refuse(R"({}: "r" and "lora_alpha" must be positive numbers)", path.string());
  }
}

}  // namespace

PeftAdapter::PeftAdapter(const fs::path& folder, const ModelSpec& base) : folder_(folder) {
  const Json config = read_json_object(folder / kAdapterConfigFile);
  check_supported(config, folder / kAdapterConfigFile, base);
  spec_ = lora_from_config(config);
  files_->open(folder / kAdapterWeightsFile);

  // The tensors say which modules are adapted, whatever patterns the config used to choose them.
  const std::set<std::string> adaptable = adaptable_modules(base);
  for (const std::string& key : files_->names()) {
    if (base.is_reward_model && key == std::string(kKeyPrefix) + kScoreName) {
      keys_[kScoreName] = key;
      continue;
    }
    const bool is_factor =
        key.starts_with(kKeyPrefix) && (key.ends_with(".lora_A.weight") || key.ends_with(".lora_B.weight"));
    const std::string name = is_factor ? with_plain_root(key.substr(kKeyPrefix.size())) : "";
    const std::string module = name.substr(0, name.rfind(".lora_"));
    if (!adaptable.contains(module)) {
      refuse(
          "{} holds {}, which adapts no projection in this model's layers; check --model, or merge the "
          "adapter with PEFT",
          folder.string(), key);
    }
    spec_.modules.insert(module);
    keys_[name] = key;
  }
  if (spec_.modules.empty())
    refuse("{} holds no tensors; save the adapter again", (folder / kAdapterWeightsFile).string());
}

WeightSource PeftAdapter::source() const {
  return [this](const ParameterSpec& factor, const Region& region) {
    const std::string key = keys_.contains(factor.name) ? keys_.at(factor.name) : factor.name;
    check_tensor(*files_, key, factor.shape, folder_);
    return read_region({{files_, key, Region::whole(factor.shape)}}, region);
  };
}

bool is_of_a_reward_model(const fs::path& adapter) {
  return member(read_json_object(adapter / kAdapterConfigFile), "task_type") == "SEQ_CLS";
}

Json adapter_config(const LoraSpec& lora, const ModelSpec& base, const std::string& base_name) {
  std::vector<std::string> targets = targets_of(base, lora.modules);
  for (std::string& target : targets) target = path_in(base, target);
  const bool whole_alpha = lora.alpha == std::floor(lora.alpha);
  Json config{{"peft_type", "LORA"},
              {"task_type", base.is_reward_model ? "SEQ_CLS" : "CAUSAL_LM"},
              {"base_model_name_or_path", base_name},
              {"r", lora.rank},
              {"lora_alpha", whole_alpha ? Json(static_cast<int64_t>(lora.alpha)) : Json(lora.alpha)},
              {"lora_dropout", lora.dropout},
              {"use_rslora", lora.rank_stabilized},
              {"target_modules", targets},
              {"bias", "none"},
              {"inference_mode", true}};
  if (base.is_reward_model) config["modules_to_save"] = {"score"};
  return config;
}

LoraSpec lora_from_config(const Json& config) {
  return {.rank = config.at("r"),
          .alpha = config.at("lora_alpha"),
          .dropout = member_or(config, "lora_dropout", 0.0),
          .rank_stabilized = member_or(config, "use_rslora", false)};
}

void write_adapter(const fs::path& folder, const ModelSpec& base, const Json& config,
                   std::vector<TensorSource> factors) {
  for (TensorSource& factor : factors) factor.name = std::string(kKeyPrefix) + path_in(base, factor.name);
  write_safetensors(folder / kAdapterWeightsFile, std::move(factors));
  write_json(folder / kAdapterConfigFile, config);
}

WeightSource with_adapter_merged(WeightSource base, WeightSource factors, LoraSpec lora) {
  return [base = std::move(base), factors = std::move(factors), lora = std::move(lora)](
             const ParameterSpec& parameter, const Region& region) {
    Tensor weight = base(parameter, region);
    const std::string module = parameter.name.substr(0, parameter.name.rfind('.'));
    if (!parameter.name.ends_with(".weight") || !lora.modules.contains(module)) return weight;
    const std::vector<Slice> rank{{0, lora.rank}};
    const Tensor a = factors({.name = module + ".lora_A.weight",
                              .shape = {lora.rank, parameter.shape[1]},
                              .kind = ParameterKind::kAdapter},
                             {{rank, region.slices[1]}});
    const Tensor b = factors({.name = module + ".lora_B.weight",
                              .shape = {parameter.shape[0], lora.rank},
                              .kind = ParameterKind::kAdapter},
                             {{region.slices[0], rank}});
    if (!weight.defined()) return weight;  // it was gathered on another rank
    const auto wide = [](const Tensor& tensor) { return tensor.to(at::kCPU, at::kFloat); };
    return wide(weight).addmm(wide(b), wide(a), /*beta=*/1, lora.scale());
  };
}

}  // namespace onefold
