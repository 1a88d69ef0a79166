#include "checkpoint/adapter.h"

#include <array>

#include "base/error.h"
#include "checkpoint/pretrained.h"

namespace onefold {
namespace {

constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kWeightsFile = "adapter_model.safetensors";
constexpr std::string_view kKeyPrefix = "base_model.model.";

constexpr std::array kUnsupportedFeatures{
    "use_dora",        "rank_pattern",           "alpha_pattern",
    "modules_to_save", "target_parameters",      "lora_bias",
    "fan_in_fan_out",  "layer_replication",      "trainable_token_indices",
    "use_qalora",      "alora_invocation_tokens"};

std::string key_of(const std::string& parameter) { return std::string(kKeyPrefix) + parameter; }

void check_supported(const Json& config, const fs::path& path) {
  if (member(config, "peft_type") != "LORA") {
    refuse("{}: the peft_type is {}; only LORA adapters are supported", path.string(),
           to_text(member(config, "peft_type")));
  }
  for (const char* feature : kUnsupportedFeatures) {
    const Json& value = member(config, feature);
    if (!value.empty() && value != false) {
      refuse(R"({}: "{}" is not supported; merge the adapter with PEFT and pass the result as --model)",
             path.string(), feature);
    }
  }
  if (!member(config, "r").is_number_integer() || config["r"] <= 0 ||
      !member(config, "lora_alpha").is_number()) {
    refuse(R"({}: "r" and "lora_alpha" must be positive numbers)", path.string());
  }
}

}  // namespace

PeftAdapter::PeftAdapter(const fs::path& folder, const ModelSpec& base) : folder_(folder) {
  const Json config = read_json_object(folder / kConfigFile);
  check_supported(config, folder / kConfigFile);
  spec_ = lora_from_config(config);
  files_.open(folder / kWeightsFile);

  // The tensors say which modules are adapted, whatever patterns the config used to choose them.
  const std::set<std::string> adaptable = adaptable_modules(base);
  for (const std::string& key : files_.names()) {
    const bool is_factor =
        key.starts_with(kKeyPrefix) && (key.ends_with(".lora_A.weight") || key.ends_with(".lora_B.weight"));
    const std::string module =
        is_factor ? key.substr(kKeyPrefix.size(), key.rfind(".lora_") - kKeyPrefix.size()) : "";
    if (!adaptable.contains(module)) {
      refuse(
          "{} holds {}, which adapts no projection in this model's layers; check --model, or merge the "
          "adapter with PEFT",
          folder.string(), key);
    }
    spec_.modules.insert(module);
  }
  if (spec_.modules.empty())
    refuse("{} holds no tensors; save the adapter again", (folder / kWeightsFile).string());
}

void PeftAdapter::load_into(const Decoder& model) const {
  for (const Parameter* factor : model.parameters().of_kind(ParameterKind::kAdapter)) {
    model.parameters().load(*factor, read_checked(files_, key_of(factor->name), factor->shape, folder_));
  }
}

void PeftAdapter::merge_into(const Decoder& model) const {
  for (const std::string& module : spec_.modules) {
    const Parameter& target = model.parameters().at(module + ".weight");
    const Tensor a =
        read_checked(files_, key_of(module + ".lora_A.weight"), {spec_.rank, target.shape[1]}, folder_);
    const Tensor b =
        read_checked(files_, key_of(module + ".lora_B.weight"), {target.shape[0], spec_.rank}, folder_);
    target.assign(merged_weight(target.master, a, b, spec_.scale()));
  }
}

Json adapter_config(const LoraSpec& lora, const ModelSpec& base, const std::string& base_name) {
  const bool whole_alpha = lora.alpha == std::floor(lora.alpha);
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", base_name},
          {"r", lora.rank},
          {"lora_alpha", whole_alpha ? Json(static_cast<int64_t>(lora.alpha)) : Json(lora.alpha)},
          {"lora_dropout", lora.dropout},
          {"use_rslora", lora.rank_stabilized},
          {"target_modules", targets_of(base, lora.modules)},
          {"bias", "none"},
          {"inference_mode", true}};
}

LoraSpec lora_from_config(const Json& config) {
  return {.rank = config.at("r"),
          .alpha = config.at("lora_alpha"),
          .dropout = member_or(config, "lora_dropout", 0.0),
          .rank_stabilized = member_or(config, "use_rslora", false)};
}

void write_adapter(const fs::path& folder, const Json& config, std::vector<TensorSource> factors) {
  for (TensorSource& factor : factors) factor.name = key_of(factor.name);
  write_safetensors(folder / kWeightsFile, std::move(factors));
  write_json(folder / kConfigFile, config);
}

Tensor merged_weight(const Tensor& weight, const Tensor& a, const Tensor& b, double scale) {
  const auto wide = [](const Tensor& tensor) { return tensor.to(at::kCPU, at::kFloat); };
  return wide(weight).addmm(wide(b), wide(a), /*beta=*/1, scale);
}

}  // namespace onefold
