#include "checkpoint/adapter.h"

#include <array>

#include "base/error.h"
#include "checkpoint/expert_factors.h"
#include "checkpoint/pretrained_weights.h"
#include "model/experts.h"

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
    const bool is_of_experts = key == "target_parameters" && value.is_array();
    if (is_understood || is_score_head || is_of_experts || value.empty() || value == false) continue;
    refuse(
        R"({}: "{}" is not supported as {:.60}; merge the adapter with PEFT and pass the result as --model)",
        path.string(), key, to_text(value));
  }
  if (!member(config, "r").is_number_integer() || config["r"] <= 0 ||
      !member(config, "lora_alpha").is_number()) {
    refuse(R"({}: "r" and "lora_alpha" must be positive numbers)", path.string());
  }
  // Before 0.19 it took the experts' inputs for their outputs.
  const std::string version = to_plain_text(member(config, "peft_version"));
  if (!member(config, "target_parameters").empty() &&
      (version.starts_with("0.17.") || version.starts_with("0.18."))) {
    refuse(
        R"({}: PEFT {} laid out "target_parameters" in another way; merge the adapter with that release, and pass the result as --model)",
        path.string(), version);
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
    const size_t factor = name.rfind(".lora_");
    const std::string module = from_peft_module(name.substr(0, factor), config);
    if (!adaptable.contains(module)) {
      refuse(
          "{} holds {}, which adapts no projection in this model's layers; check --model, or merge the "
          "adapter with PEFT",
          folder.string(), key);
    }
    spec_.modules.insert(module);
    keys_[module + name.substr(factor)] = key;
  }
  if (spec_.modules.empty())
    refuse("{} holds no tensors; save the adapter again", (folder / kAdapterWeightsFile).string());
}

WeightSource PeftAdapter::source() const {
  // A merge asks for the two factors of one expert after another, so the latest of the experts' are kept.
  return [this, kept = std::map<std::string, Tensor>()](const ParameterSpec& factor,
                                                        const Region& region) mutable {
    const std::string key = keys_.contains(factor.name) ? keys_.at(factor.name) : factor.name;
    const bool is_of_experts = factor.shape.size() == 3;
    const Shape shape = is_of_experts ? peft_shape_of(factor.name, factor.shape) : factor.shape;
    check_tensor(*files_, key, shape, folder_);
    if (!is_of_experts) return read_region({{files_, key, Region::whole(shape)}}, region);
    if (!kept.contains(key)) {
      if (kept.size() == 2) kept.clear();
      kept[key] = from_peft_factor(factor.name, factor.shape, files_->read_rows(key, {0, shape[0]}));
    }
    return region_of(kept[key], region);
  };
}

bool is_of_a_reward_model(const fs::path& adapter) {
  return member(read_json_object(adapter / kAdapterConfigFile), "task_type") == "SEQ_CLS";
}

bool adapts_the_tower(const fs::path& adapter) {
  if (!fs::exists(adapter / kAdapterWeightsFile)) return false;
  TensorFiles files;
  files.open(adapter / kAdapterWeightsFile);
  return std::ranges::any_of(files.names(), [](const std::string& key) {
    return key.starts_with(kKeyPrefix) && is_of_vision(key.substr(kKeyPrefix.size()));
  });
}

Json adapter_config(const LoraSpec& lora, const ModelSpec& base, const std::string& base_name) {
  std::vector<std::string> targets;
  std::vector<std::string> of_experts;
  for (const std::string& target : targets_of(base, lora.modules))
    (holds_experts("." + target) ? of_experts : targets).push_back(path_in(base, target));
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
  // PEFT opens such an adapter only without dropout.
  if (!of_experts.empty()) config.update({{"target_parameters", of_experts}, {"lora_dropout", 0.0}});
  if (base.is_reward_model) config["modules_to_save"] = {"score"};
  return config;
}

LoraSpec lora_from_config(const Json& config) {
  return {.rank = config.at("r"),
          .alpha = config.at("lora_alpha"),
          .dropout = member_or(config, "lora_dropout", 0.0),
          .rank_stabilized = member_or(config, "use_rslora", false)};
}

std::set<std::string> modules_of(const Json& config, const ModelSpec& base) {
  std::vector<std::string> targets = config.at("target_modules");
  for (const Json& target : member(config, "target_parameters")) targets.push_back(target);
  return select_modules(base, targets);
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
    const bool is_of_experts = holds_experts(parameter.name);
    const std::string module =
        is_of_experts ? parameter.name : parameter.name.substr(0, parameter.name.rfind('.'));
    if (!(is_of_experts || parameter.name.ends_with(".weight")) || !lora.modules.contains(module))
      return weight;
    // With the rank in place of the weight's outputs or inputs.
    const auto factor = [&](const char* suffix, size_t dimension) {
      ParameterSpec spec{.name = module + suffix, .shape = parameter.shape, .kind = ParameterKind::kAdapter};
      Region part = region;
      spec.shape[dimension] = lora.rank;
      part.slices[dimension] = {{0, lora.rank}};
      return factors(spec, part);
    };
    const Tensor a = factor(".lora_A.weight", parameter.shape.size() - 2);
    const Tensor b = factor(".lora_B.weight", parameter.shape.size() - 1);
    if (!weight.defined()) return weight;  // it was gathered on another rank
    const auto wide = [](const Tensor& tensor) { return tensor.to(at::kCPU, at::kFloat); };
    return is_of_experts ? wide(weight).baddbmm(wide(b), wide(a), /*beta=*/1, lora.scale())
                         : wide(weight).addmm(wide(b), wide(a), /*beta=*/1, lora.scale());
  };
}

}  // namespace onefold
