#pragma once

#include "data/order.h"
#include "preference/pair_objective.h"
#include "preference/reference_scores.h"
#include "run/splits.h"
#include "run/training_run.h"

namespace onefold {

// Steps on preference pairs, for DPO and its kin and for reward models.
class PairLoop final : public Job {
 public:
  struct Config {
    PairLoss loss;
    DataOrder order;
    int64_t batch_size;
    int64_t steps;
    std::string training_fingerprint;
  };

  PairLoop(TrainingRun& run, const Splits<Pair>& data, Config config)
      : run_(run), data_(data), config_(std::move(config)) {}

  // Before the run starts or resumes, while its model is still the starting one. It scores the pairs that the
  // run will use and that no checkpoint has the scores of.
  void score_reference(ModelSource& source, Console& console);

  void train() override;
  Json evaluate() override;

  Json state() const override;
  std::vector<StateTensor> tensors() const override;

 private:
  enum Split : uint8_t { kTraining, kValidation };
  struct PairBatch {
    Split split;
    Shape pairs;
  };

  std::vector<PairBatch> validation_batches() const;
  std::vector<PairBatch> unscored_batches();
  PairObjective objective_of(const PairBatch& batch) const;

  TrainingRun& run_;
  const Splits<Pair>& data_;
  Config config_;
  std::vector<ReferenceScores> reference_;  // by split; none if the loss needs none
  std::string starting_model_;              // a digest
  double reference_seconds_ = 0;            // until a step has recorded them
};

}  // namespace onefold
