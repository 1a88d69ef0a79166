#pragma once

#include "cli/parser.h"
#include "rewards/rewards.h"

namespace onefold {

struct RewardOptions {
  bool is_empty() const { return types.empty() && custom.empty() && model.empty(); }
  bool has_builtin() const;
  void declare(Parser& parser);
  void declare_model(Parser& parser);
  double model_weight() const { return weights.empty() ? 1 : weights.back(); }
  // Starts the workers, so that a function that does not load is refused now.
  Rewards build(const CommandLine& line, Files& files) const;

  std::vector<std::string> types;
  std::vector<std::string> custom;
  std::string model;
  std::vector<double> weights;
  std::string url;
  double timeout_seconds = 60;
  int64_t workers = 4;
  bool debugs = false;
  std::string label_key;
};

}  // namespace onefold
