#include "model/lora.h"

#include "base/error.h"
#include "model/decoder.h"
#include "model/experts.h"

namespace onefold {
namespace {

// A bare "down_proj" is that of the dense layers and the shared experts.
bool selects(const std::string& target, const std::string& module, const ModelSpec& spec) {
  if (spec.vision && is_of_vision(module) && target != module &&
      !(is_of_a_merger(module) ? spec.vision->trains_mergers : spec.vision->trains_blocks))
    return false;
  if (target == "all-experts") return true;
  if (holds_experts(module) && target == "down_proj") return false;
  if (target == "all-linear") return !holds_experts(module);
  return module == with_plain_root(target) || module.ends_with("." + target);
}

// Beside routed experts an MLP's projections keep their parent's name, or PEFT takes them for the experts'.
std::vector<std::string> short_names(const ModelSpec& spec, const std::set<std::string>& modules) {
  std::set<std::string> names;
  for (const std::string& module : modules) {
    size_t dot = module.rfind('.');
    if (spec.experts.count > 0 && module.find(".mlp.") != std::string::npos && module.ends_with("_proj"))
      dot = module.rfind('.', dot - 1);
    names.insert(module.substr(dot + 1));
  }
  return {names.begin(), names.end()};
}

}  // namespace

std::set<std::string> adaptable_modules(const ModelSpec& spec) {
  std::set<std::string> modules;
  const Decoder outline = Decoder::outline(spec, std::nullopt);
  for (const Parameter& parameter : outline.parameters()) {
    const std::string& name = parameter.name;
    if (parameter.is_adaptable) modules.insert(holds_experts(name) ? name : name.substr(0, name.rfind('.')));
  }
  return modules;
}

std::set<std::string> select_modules(const ModelSpec& spec, const std::vector<std::string>& targets) {
  const std::set<std::string> all = adaptable_modules(spec);
  std::set<std::string> selected;
  for (const std::string& target : targets) {
    if (target == "all-experts" && spec.experts.count == 0)
      refuse("--target-modules all-experts: the model has no routed experts; use all-linear");
    bool matched = false;
    for (const std::string& module : all) {
      if (!selects(target, module, spec)) continue;
      selected.insert(module);
      matched = true;
    }
    if (!matched) {
      refuse("--target-modules {} names no module that LoRA can adapt; use all-linear{} or any of {}{}",
             target, spec.experts.count > 0 ? ", all-experts" : "", joined(short_names(spec, all), ", "),
             spec.experts.count > 0 ? " (routers take no adapter)" : "");
    }
  }
  return selected;
}

std::vector<std::string> targets_of(const ModelSpec& spec, const std::set<std::string>& modules) {
  std::vector<std::string> names = short_names(spec, modules);
  // PEFT would take the tower's "proj" for its convolution too.
  if (std::ranges::none_of(modules, is_of_vision) && select_modules(spec, names) == modules) return names;
  return {modules.begin(), modules.end()};
}

std::string coverage_text(const ModelSpec& spec, const LoraSpec& lora) {
  const char* const frozen =
      std::ranges::any_of(lora.modules, holds_experts)
          ? "; routers stay frozen"
          : "; routers and routed experts stay frozen (see --target-modules all-experts)";
  return formatted("rank {} on {}: {}{}", lora.rank, counted(std::ssize(lora.modules), "module"),
                   joined(short_names(spec, lora.modules), ", "), spec.experts.count > 0 ? frozen : "");
}

}  // namespace onefold
