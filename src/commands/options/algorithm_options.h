#pragma once

#include "cli/parser.h"
#include "rl/algorithm.h"

namespace onefold {

// --advantage-estimator chooses the whole algorithm, and the other options each change one part of it.
struct AlgorithmOptions {
  void declare_policy_loss(Parser& parser);
  void declare_distillation(Parser& parser);
  // Refuses options that contradict each other.
  void check() const;
  Algorithm algorithm(double temperature, int64_t length_limit) const;

  bool has_teacher() const { return !teacher.empty(); }
  bool compares_answers() const { return !distills && estimator != "reinforce_plus_plus"; }
  bool averages_tokens() const;
  std::string kl_type_in_use() const { return kl_type.value_or(reward_kl != 0 ? "k1" : "low_var_kl"); }

  bool distills = false;
  double beta = 1;
  std::string teacher;
  double teacher_coefficient = 1;

  std::string estimator = "grpo";
  std::optional<std::string> loss_type;
  std::optional<std::string> scale;
  bool no_std_normalization = false;
  std::optional<bool> whitens;
  std::optional<bool> per_token_loss;
  std::optional<std::string> ratio_level;
  double advantage_epsilon = AdvantageRule().epsilon;
  double gamma = 1;
  double reward_kl = 0;
  bool moves_kl_to_reward = false;
  std::optional<std::string> kl_type;
  std::string importance_mode = "truncate";
  std::string importance_level = "token";
  bool masks_off_policy = false;
  std::string off_policy_anchor = "old";
  OffPolicyMask off_policy_mask;
  PolicyLossConfig loss;
};

}  // namespace onefold
