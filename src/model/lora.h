#pragma once

#include <cmath>
#include <cstdint>
#include <set>
#include <string>

#include "model/spec.h"

namespace onefold {

struct LoraSpec {
  double scale() const {
    return alpha / (rank_stabilized ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
  }

  int64_t rank = 8;
  double alpha = 32;
  double dropout = 0;
  bool rank_stabilized = false;
  std::set<std::string> modules;  // such as "model.layers.0.self_attn.q_proj"
};

// Every module that can carry an adapter: the layers' projections and the routed experts, but no router.
std::set<std::string> adaptable_modules(const ModelSpec& spec);

// The modules that --target-modules names: "all-linear", which leaves out the routed experts; "all-experts",
// which does not; or the ends of module paths, as in PEFT.
std::set<std::string> select_modules(const ModelSpec& spec, const std::vector<std::string>& targets);

// The shortest list of targets that selects exactly `modules`.
std::vector<std::string> targets_of(const ModelSpec& spec, const std::set<std::string>& modules);
// Which modules are adapted, and what is left out, for the log.
std::string coverage_text(const ModelSpec& spec, const LoraSpec& lora);

}  // namespace onefold
