#include "model/lora.h"

#include "base/error.h"

namespace onefold {
namespace {

std::vector<std::string> projections_of(const ModelSpec& spec, const LayerSpec& layer) {
  std::vector<std::string> names{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                                 "self_attn.o_proj"};
  if (layer.mixer == Mixer::kDeltaNet) {
    names = {"linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.in_proj_b",
             "linear_attn.in_proj_a", "linear_attn.out_proj"};
  }
  if (!layer.has_experts) {
    names.insert(names.end(), {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"});
  } else if (spec.experts.shared_width > 0) {
    names.insert(names.end(), {"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj",
                               "mlp.shared_expert.down_proj", "mlp.shared_expert_gate"});
  }
  return names;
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
  for (size_t layer = 0; layer < spec.layers.size(); ++layer) {
    for (const std::string& projection : projections_of(spec, spec.layers[layer]))
      modules.insert(formatted("model.layers.{}.{}", layer, projection));
  }
  return modules;
}

std::set<std::string> select_modules(const ModelSpec& spec, const std::vector<std::string>& targets) {
  const std::set<std::string> all = adaptable_modules(spec);
  std::set<std::string> selected;
  for (const std::string& target : targets) {
    bool matched = false;
    for (const std::string& module : all) {
      if (target != "all-linear" && module != with_plain_root(target) && !module.ends_with("." + target))
        continue;
      selected.insert(module);
      matched = true;
    }
    if (!matched) {
      refuse("--target-modules {} names no module that LoRA can adapt; use all-linear or any of {}{}", target,
             joined(short_names(spec, all), ", "),
             spec.experts.count > 0 ? " (routers and routed experts take no adapter)" : "");
    }
  }
  return selected;
}

std::vector<std::string> targets_of(const ModelSpec& spec, const std::set<std::string>& modules) {
  std::vector<std::string> names = short_names(spec, modules);
  if (select_modules(spec, names) == modules) return names;
  return {modules.begin(), modules.end()};
}

std::string coverage_text(const ModelSpec& spec, const LoraSpec& lora) {
  return formatted("rank {} on {}: {}{}", lora.rank, counted(std::ssize(lora.modules), "module"),
                   joined(short_names(spec, lora.modules), ", "),
                   spec.experts.count > 0 ? "; routers and routed experts stay frozen" : "");
}

}  // namespace onefold
