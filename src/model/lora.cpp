#include "model/lora.h"

#include <array>

#include "base/error.h"

namespace onefold {
namespace {

constexpr std::array kProjections{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                                  "self_attn.o_proj", "mlp.gate_proj",    "mlp.up_proj",
                                  "mlp.down_proj"};

std::vector<std::string> last_names(const std::set<std::string>& modules) {
  std::set<std::string> names;
  for (const std::string& module : modules) names.insert(module.substr(module.rfind('.') + 1));
  return {names.begin(), names.end()};
}

}  // namespace

std::set<std::string> adaptable_modules(const ModelSpec& spec) {
  std::set<std::string> modules;
  for (int64_t layer = 0; layer < spec.layers; ++layer) {
    for (const char* projection : kProjections)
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
      if (target != "all-linear" && module != target && !module.ends_with("." + target)) continue;
      selected.insert(module);
      matched = true;
    }
    if (!matched) {
      refuse("--target-modules {} names no module that LoRA can adapt; use all-linear or any of {}", target,
             joined(last_names(all), ", "));
    }
  }
  return selected;
}

std::vector<std::string> targets_of(const ModelSpec& spec, const std::set<std::string>& modules) {
  std::vector<std::string> names = last_names(modules);
  if (select_modules(spec, names) == modules) return names;
  return {modules.begin(), modules.end()};
}

}  // namespace onefold
