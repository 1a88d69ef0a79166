#include "commands/options/pair_options.h"

namespace onefold {

PairLoss PairOptions::loss() const {
  const std::map<std::string, PairLossKind> kinds{{"sigmoid", PairLossKind::kSigmoid},
                                                  {"ipo", PairLossKind::kIpo},
                                                  {"simpo", PairLossKind::kSimpo},
                                                  {"orpo", PairLossKind::kOrpo}};
  PairLoss result = given;
  if (!loss_type.empty()) result.kind = kinds.at(loss_type);
  result.beta = beta.value_or(result.kind == PairLossKind::kSimpo ? 2 : result.beta);
  return result;
}

DpoOptions::DpoOptions() {
  loss_type = "sigmoid";
  training.optimizer.full_lr = 1e-6;
  training.output.folder = "runs/dpo";
}

void DpoOptions::declare(Parser& parser) {
  declare_shared(parser);
  auto add = parser.section("Preferences");
  add("loss-type", loss_type, "sigmoid is DPO itself; simpo and orpo need no reference")
      .one_of({"sigmoid", "ipo", "simpo", "orpo"})
      .fixed_for_a_run();
  add("beta", beta,
      "Scales the log-probs in the loss; in DPO, more stays closer to the start (default: 0.1, and 2 for "
      "simpo)")
      .above(0);
  add("simpo-gamma", given.simpo_gamma, "The margin that simpo asks for").at_least(0);
  add("rpo-alpha", given.nll_weight, "The weight of an SFT loss on the chosen answers").at_least(0);
}

RmOptions::RmOptions() {
  given.kind = PairLossKind::kRewardModel;
  training.model.head = Head::kScoreOrNew;
  training.output.folder = "runs/rm";
}

void RmOptions::declare(Parser& parser) {
  declare_shared(parser);
  parser
      .section("Preferences")("center-rewards-coefficient", given.centering,
                              "The weight of a loss that keeps a pair's two rewards around 0")
      .at_least(0);
}

}  // namespace onefold
