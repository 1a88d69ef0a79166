#include "rl/policy_step.h"

#include "rl/distill_objective.h"

namespace onefold {

void PolicyStep::add(const Round& round, int64_t index, bool is_last, int64_t first_sample) {
  const Round::Step part = round.step(index, /*needs_metrics=*/totals_.passed_targets == 0, first_sample);
  const Round::Step::Totals& all = part.totals;
  if (all.samples == 0) return;
  const int64_t count = algorithm_.loss.per_token_loss ? all.targets : all.samples;
  if (totals_.count == 0) totals_.divisor = count;
  totals_.count += count;
  totals_.targets += all.targets;
  totals_.passed_targets += all.passed_targets;
  totals_.sums["train/entropy"] += all.other_surprise;

  Passes passes = part.own.passes();
  passes.all_tokens = all.passed_tokens;
  passes.has_gradient = all.has_gradient;
  const Sample probe = sample_of(part.probe);
  const auto train_on = [&](auto objective) {
    run_.accumulate(passes, {all.targets, all.tokens, {&probe, 1}}, objective, is_last);
    for (const auto& [name, sum] : objective.metric_sums(run_.model().mesh())) totals_.sums[name] += sum;
  };
  if (const auto& beta = algorithm_.distillation_beta) {
    train_on(DistillObjective(part.own, *teacher_, *beta, algorithm_.loss.temperature, totals_.divisor));
  } else {
    train_on(PolicyObjective(part.own.experiences, algorithm_.loss, totals_.divisor));
  }
  if (teacher_ == nullptr) totals_.sums.erase("train/teacher_kl");
}

Json PolicyStep::apply() {
  const Totals totals = std::exchange(totals_, {});
  if (totals.count == 0) return run_.skip("each of its samples was cut off or has no reward");
  Json metrics = run_.apply(ratio(totals.divisor, totals.count));
  // A token with no pass is known not to be clipped, and its surprise is an estimate of its entropy. Without
  // those, a policy that has collapsed on most prompts would look sound.
  for (const auto& [name, sum] : totals.sums) {
    const bool is_of_all = name == "train/pg_clipfrac" || name == "train/entropy";
    metrics[name] = ratio(sum, is_of_all ? totals.targets : totals.passed_targets);
  }
  return metrics;
}

}  // namespace onefold
