#include "preference/pair_loop.h"

#include "base/estimate.h"
#include "base/hash.h"
#include "run/base_model.h"
#include "train/scorer.h"

namespace onefold {
namespace {

void run_without_gradient(const Decoder& model, PairObjective& objective) {
  run_forward(model, objective.own_passes(), {},
              [&](const MicroBatch& micro, const Tensor& hidden) { objective.apply(model, micro, hidden); });
}

}  // namespace

std::vector<PairLoop::PairBatch> PairLoop::validation_batches() const {
  std::vector<PairBatch> batches;
  for (int64_t pair = 0; data_.validation && pair < data_.validation->size(); ++pair) {
    if (pair % config_.batch_size == 0) batches.push_back({kValidation});
    batches.back().pairs.push_back(pair);
  }
  return batches;
}

// As the first epoch's steps will take them, so that the first loss is exactly that of no change.
std::vector<PairLoop::PairBatch> PairLoop::unscored_batches() {
  std::vector<PairBatch> batches = validation_batches();
  const int64_t steps = std::min(config_.steps, ceil_div(data_.training.size(), config_.batch_size));
  for (int64_t step = 1; step <= steps; ++step)
    batches.push_back({kTraining, config_.order.batch(step, config_.batch_size)});
  std::erase_if(batches, [&](const PairBatch& batch) { return reference_[batch.split].has(batch.pairs); });
  return batches;
}

PairObjective PairLoop::objective_of(const PairBatch& batch) const {
  const Records<Pair>& all =
      batch.split == kValidation && data_.validation ? *data_.validation : data_.training;
  std::vector<Pair> pairs;
  for (const int64_t pair : batch.pairs) pairs.push_back(all[pair]);
  return {std::move(pairs),
          reference_.empty() ? std::vector<float>() : reference_[batch.split].of(batch.pairs), config_.loss,
          run_.model().mesh(), run_.limit()};
}

void PairLoop::score_reference(ModelSource& source, Console& console) {
  if (!config_.loss.needs_reference()) return;
  reference_.emplace_back("training", data_.training.size(), config_.training_fingerprint);
  if (data_.validation)
    reference_.emplace_back("validation", data_.validation->size(), fingerprint(*data_.validation));
  if (const auto& checkpoint = run_.folder().resumed()) {
    const Json& state = checkpoint->state().at("job");
    starting_model_ = member_or<std::string>(state, "starting_model", "");
    for (ReferenceScores& scores : reference_) scores.restore(state, *checkpoint);
  }
  const std::vector<PairBatch> batches = unscored_batches();
  if (batches.empty()) return;

  const std::string digest =
      Checksum().add(base_digest(source, run_.model())).add(source.adapter_digest()).hex();
  if (!starting_model_.empty() && starting_model_ != digest) {
    refuse(
        "--resume: more pairs need the reference's log-probs, and --model or --adapter has other weights "
        "than when the run started; pass the same ones");
  }
  starting_model_ = digest;
  const Stopwatch watch;
  for (int64_t done = 0; const PairBatch& batch : batches) {
    console.progress("reference batch", done++, std::ssize(batches), "");
    PairObjective objective = objective_of(batch);
    run_without_gradient(run_.model(), objective);
    reference_[batch.split].set(batch.pairs, objective.scores());
  }
  console.progress("reference batch", std::ssize(batches), std::ssize(batches), "");
  reference_seconds_ = watch.seconds();
}

void PairLoop::train() {
  while (run_.begin_step()) {
    PairObjective objective =
        objective_of({kTraining, config_.order.batch(run_.steps_done() + 1, config_.batch_size)});
    // The weights are tried on a chosen answer: a rejected one is meant to become unlikely.
    const Samples all = objective.samples();
    if (run_.model().spec().vision && run_.steps_done() + 1 < config_.steps) {
      run_.expect(all);
      run_.expect(objective_of({kTraining, config_.order.batch(run_.steps_done() + 2, config_.batch_size)})
                      .samples());
    }
    run_.accumulate(objective.own_passes(), {count_targets(all), count_tokens(all), all.first(1)}, objective,
                    /*is_last=*/true);
    Json metrics = run_.apply();
    metrics.update(objective.sums().metrics("train", config_.loss));
    if (reference_seconds_ > 0) metrics["perf/reference_time"] = std::exchange(reference_seconds_, 0);
    run_.end_step(metrics);
  }
}

Json PairLoop::evaluate() {
  if (!data_.validation) return Json::object();
  PairObjective::Sums sums;
  for (const PairBatch& batch : validation_batches()) {
    PairObjective objective = objective_of(batch);
    run_without_gradient(run_.model(), objective);
    sums += objective.sums();
  }
  Json metrics = sums.metrics("eval", config_.loss);
  metrics["eval/loss"] = sums.loss_of(config_.loss);
  Estimate wins;
  for (int64_t pair = 0; pair < std::llround(sums.pairs); ++pair)
    wins.add(pair < std::llround(sums.right) ? 1 : 0);
  wins.add_interval_to(metrics, "eval/reward_accuracy");
  note("eval/loss {:.4f}, and the chosen answer wins {:.1f}% of the pairs{}", sums.loss_of(config_.loss),
       100 * wins.mean(), wins.interval_text());
  return metrics;
}

Json PairLoop::state() const {
  Json state{{"starting_model", starting_model_}};
  for (const ReferenceScores& scores : reference_) scores.describe(state);
  return state;
}

std::vector<StateTensor> PairLoop::tensors() const {
  std::vector<StateTensor> tensors;
  std::ranges::transform(reference_, std::back_inserter(tensors), &ReferenceScores::tensor);
  return tensors;
}

}  // namespace onefold
