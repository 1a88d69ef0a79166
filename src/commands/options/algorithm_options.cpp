#include "commands/options/algorithm_options.h"

#include "base/log.h"

namespace onefold {
namespace {

using Baseline = AdvantageRule::Baseline;
using Scale = AdvantageRule::Scale;

enum class Average : uint8_t { kOfAnswers, kOfTokens, kOfLengthLimits };

struct LossType {
  Surrogate::Kind surrogate = Surrogate::Kind::kClipped;
  Average mean = Average::kOfAnswers;
};

struct Estimator {
  AdvantageRule advantages;
  LossType loss;
  bool is_by_token = false;
};

const std::map<std::string, LossType>& loss_types() {
  static const std::map<std::string, LossType> kTypes{
      {"grpo", {}},
      {"dapo", {.mean = Average::kOfTokens}},
      {"bnpo", {.mean = Average::kOfTokens}},
      {"dr_grpo", {.mean = Average::kOfLengthLimits}},
      {"cispo", {Surrogate::Kind::kCispo, Average::kOfTokens}},
      {"sapo", {Surrogate::Kind::kSapo}}};
  return kTypes;
}

const std::map<std::string, Estimator>& estimators() {
  static const std::map<std::string, Estimator> kEstimators{
      {"grpo", {}},
      {"gspo", {}},
      {"cispo", {.loss = loss_types().at("cispo")}},
      {"sapo", {.loss = loss_types().at("sapo")}},
      {"dr_grpo", {{.scale = Scale::kNone}, loss_types().at("dr_grpo")}},
      {"rloo", {{Baseline::kOthersMean, Scale::kNone}, {Surrogate::Kind::kReinforce, Average::kOfTokens}}},
      {"reinforce_plus_plus", {.advantages = {Baseline::kNone, Scale::kNone}, .is_by_token = true}},
      {"reinforce_plus_plus_baseline", {.advantages = {.scale = Scale::kNone}, .is_by_token = true}}};
  return kEstimators;
}

const std::map<std::string, Scale>& scales() {
  static const std::map<std::string, Scale> kScales{{"group", Scale::kGroup},
                                                    {"batch", Scale::kRound},
                                                    {"advantages", Scale::kAdvantages},
                                                    {"none", Scale::kNone}};
  return kScales;
}

const std::map<std::string, KlEstimator>& kl_estimators() {
  static const std::map<std::string, KlEstimator> kEstimators{{"k1", KlEstimator::kK1},
                                                              {"k2", KlEstimator::kK2},
                                                              {"k3", KlEstimator::kK3},
                                                              {"low_var_kl", KlEstimator::kLowVariance}};
  return kEstimators;
}

LossType loss_type_of(const AlgorithmOptions& options) {
  return options.loss_type ? loss_types().at(*options.loss_type) : estimators().at(options.estimator).loss;
}

}  // namespace

void AlgorithmOptions::declare_policy_loss(Parser& parser) {
  auto add = parser.section("Advantages");
  add("advantage-estimator", estimator, "The algorithm; the options below change one part of it each")
      .one_of(names_in(estimators()));
  add("scale-rewards", scale,
      "Divide advantages by the standard deviation of the group's rewards, the round's rewards, or the "
      "round's advantages (default: the estimator's)")
      .one_of(names_in(scales()));
  add("disable-grpo-std-normalization", no_std_normalization, "The same as --scale-rewards none");
  add("advantage-epsilon", advantage_epsilon, "Added to that standard deviation").above(0);
  add("normalize-advantages", whitens,
      "Whiten advantages over the round's tokens (default: only for REINFORCE++)");
  add("kl-coef", reward_kl,
      "For rloo and REINFORCE++: the weight with which the KL divergence comes off the reward")
      .at_least(0);
  add("kl-in-reward", moves_kl_to_reward,
      "Take --kl-loss-coef times an answer's summed KL off its reward, and not into the loss");
  add("gamma", gamma, "For reinforce_plus_plus: the discount from one token to the next").within(0, 1);

  add = parser.section("Loss");
  add("loss-type", loss_type,
      "The loss by TRL's and ms-swift's name, with the estimator's advantages (default: its own)")
      .one_of(names_in(loss_types()));
  add("importance-sampling-level", ratio_level,
      "One probability ratio per token, or per answer (default: token, but for gspo)")
      .one_of({"token", "sequence"});
  Surrogate& surrogate = loss.surrogate;
  add("eps-clip", surrogate.clip_low, "Clip the probability ratio from below, at 1 minus this value")
      .within(0, 1);
  add("eps-clip-high", surrogate.clip_high, "Clip the probability ratio from above, at 1 plus this value")
      .at_least(0);
  add("eps-clip-c", surrogate.dual_clip,
      "Dual clip: for a negative advantage, a ratio above this has no gradient")
      .above(1);
  add("sapo-tau-pos", surrogate.positive_temperature, "The steepness of SAPO's gate for a positive advantage")
      .above(0);
  add("sapo-tau-neg", surrogate.negative_temperature, "The same for a negative one").above(0);
  add("kl-loss-coef", loss.kl_coefficient,
      "Weight of the KL divergence from the starting model; with LoRA, from the base model")
      .at_least(0);
  add("kl-loss-type", kl_type, "Estimator of the KL divergence (default: low_var_kl, and k1 with --kl-coef)")
      .one_of(names_in(kl_estimators()));
  add("use-unbiased-kl", loss.weights_kl,
      "Multiply that estimate by the probability ratio, as in DeepSeek-V3.2");
  add("entropy-coef", loss.entropy_coefficient, "The weight of the entropy bonus");
  add("calculate-per-token-loss", per_token_loss,
      "Give every token the same weight, instead of every answer (default: only for cispo and rloo)");

  add = parser.section("Off-policy corrections");
  add("use-tis", loss.importance.is_used,
      "Correct for the gap between sampler and trainer, by importance sampling");
  add("tis-clip", loss.importance.ceiling, "Maximum importance weight of that correction").above(0);
  add("tis-clip-low", loss.importance.floor, "Its minimum").at_least(0);
  add("tis-mode", importance_mode, "A weight outside those bounds becomes the bound, or 0")
      .one_of({"truncate", "mask"});
  add("tis-level", importance_level,
      "One weight per token, or their product or geometric mean over an answer")
      .one_of({"token", "sequence", "mean"});
  add("use-opsm", masks_off_policy,
      "Drop an answer with a negative advantage once the policy has moved away from it");
  add("opsm-delta", off_policy_mask.threshold,
      "That is, once its log-probs have fallen by more than this on average");
  add("opsm-against", off_policy_anchor,
      "Fallen from those before the round's updates, or from the sampler's")
      .one_of({"old", "sampler"});

  add = parser.section("Teacher");
  add("teacher-model", teacher,
      "A model with the same tokens, whose log-probs of the sampled tokens add to the advantages")
      .names_a_path();
  add("opd-kl-coef", teacher_coefficient, "The weight of that term").at_least(0);
}

void AlgorithmOptions::declare_distillation(Parser& parser) {
  auto add = parser.section("Teacher");
  add("teacher-model", teacher, "The model to learn from; it must have the same tokens")
      .required()
      .names_a_path();
  add("beta", beta,
      "1 is the KL from the student to the teacher, 0 the other way, and between is their generalised JSD")
      .within(0, 1);
}

bool AlgorithmOptions::averages_tokens() const {
  return distills || per_token_loss.value_or(loss_type_of(*this).mean == Average::kOfTokens);
}

void AlgorithmOptions::check() const {
  const bool is_by_token = estimators().at(estimator).is_by_token;
  if (reward_kl != 0 && !is_by_token && estimator != "rloo") {
    refuse("--kl-coef is for rloo and REINFORCE++, and {} has the KL as a loss; use --kl-loss-coef",
           estimator);
  }
  if (reward_kl != 0 && loss.kl_coefficient != 0)
    refuse("--kl-coef and --kl-loss-coef would count the KL twice; drop one");
  if (loss.importance.floor > loss.importance.ceiling)
    refuse("--tis-clip-low {} is above --tis-clip {}; lower it", loss.importance.floor,
           loss.importance.ceiling);
  if (no_std_normalization && scale.value_or("none") != "none")
    refuse("--disable-grpo-std-normalization and --scale-rewards {} contradict each other; drop one",
           scale.value_or(""));
  if (estimator == "reinforce_plus_plus" && scale == "group")
    refuse("reinforce_plus_plus has no groups for --scale-rewards group; use reinforce_plus_plus_baseline");
  if (averages_tokens() && loss_type_of(*this).mean == Average::kOfLengthLimits)
    refuse("dr_grpo divides by the length limit, and --calculate-per-token-loss by the tokens; drop one");

  const AlgorithmOptions usual;
  const bool bounds_weights = importance_mode != usual.importance_mode ||
                              importance_level != usual.importance_level || loss.importance.floor != 0;
  if (bounds_weights && !loss.importance.is_used)
    warn("--tis-mode, --tis-level and --tis-clip-low have no effect without --use-tis");
  if (off_policy_mask.threshold != usual.off_policy_mask.threshold && !masks_off_policy)
    warn("--opsm-delta has no effect without --use-opsm");
  if (gamma != usual.gamma && estimator != "reinforce_plus_plus")
    warn("--gamma has no effect but in reinforce_plus_plus");
  if (teacher_coefficient != usual.teacher_coefficient && teacher_coefficient != 0 && !has_teacher())
    warn("--opd-kl-coef has no effect without --teacher-model");
}

Algorithm AlgorithmOptions::algorithm(double temperature, int64_t length_limit) const {
  const Estimator& chosen = estimators().at(estimator);
  Algorithm result{.advantages = chosen.advantages, .loss = loss};
  result.advantages.epsilon = advantage_epsilon;
  if (distills) result.distillation_beta = beta;
  if (scale || no_std_normalization) result.advantages.scale = scales().at(scale.value_or("none"));

  PolicyLossConfig& config = result.loss;
  config.temperature = temperature;
  config.surrogate.kind = loss_type_of(*this).surrogate;
  config.sequence_ratio = ratio_level ? ratio_level == "sequence" : estimator == "gspo";
  config.per_token_loss = averages_tokens();
  if (loss_type_of(*this).mean == Average::kOfLengthLimits) config.fixed_length = length_limit;
  config.kl_estimator = kl_estimators().at(kl_type_in_use());
  config.teacher_coefficient = has_teacher() ? teacher_coefficient : 0;
  config.importance.masks = importance_mode == "mask";
  if (importance_level == "sequence") config.importance.level = ImportanceRule::Level::kProduct;
  if (importance_level == "mean") config.importance.level = ImportanceRule::Level::kMean;
  if (masks_off_policy) config.off_policy_mask = {off_policy_mask.threshold, off_policy_anchor == "sampler"};

  if (moves_kl_to_reward) result.answer_kl = std::exchange(config.kl_coefficient, 0);
  if (!chosen.is_by_token) result.answer_kl += reward_kl;
  if (chosen.is_by_token || whitens == true) {
    result.by_token = {.kl_coefficient = chosen.is_by_token ? reward_kl : 0,
                       .kl_estimator = config.kl_estimator,
                       .discount = estimator == "reinforce_plus_plus" ? std::optional(gamma) : std::nullopt,
                       .teacher_coefficient = config.teacher_coefficient,
                       .whitens = whitens.value_or(true)};
  }
  return result;
}

}  // namespace onefold
