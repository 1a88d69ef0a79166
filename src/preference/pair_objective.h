#pragma once

#include "data/pairs.h"
#include "parallel/mesh.h"
#include "preference/pair_loss.h"
#include "train/objective.h"
#include "train/shares.h"

namespace onefold {

// The loss of a batch of pairs that every rank has. A pair stays in one pass, which computes its prompt once.
class PairObjective final : public TokenObjective {
 public:
  // Over some pairs.
  struct Sums {
    Sums& operator+=(const Sums& other);
    // As means, under `prefix`/.
    Json metrics(const std::string& prefix, const PairLoss& loss) const;
    double loss_of(const PairLoss& loss) const;

    double pairs = 0;
    double pair_losses = 0;
    double right = 0;
    double chosen_rewards = 0;
    double rejected_rewards = 0;
    double chosen_logprobs = 0;
    double chosen_tokens = 0;
    double nll = 0;  // of the tokens that the loss's own term covers
    double nll_tokens = 0;
  };

  // `reference` has two scores a pair, or none.
  PairObjective(std::vector<Pair> pairs, std::vector<float> reference, const PairLoss& loss, const Mesh& mesh,
                const MicroBatchLimit& limit);

  Samples samples() const { return samples_; }
  const Passes& own_passes() const { return passes_; }

  bool needs_whole_samples() const override { return true; }
  Tensor loss(const ops::TokenScores& scores, int64_t first) override;

  // Of what loss() has seen on any rank; both wait for the device. The first has two a pair.
  std::vector<float> scores() const;
  Sums sums() const;

 private:
  void index_own_targets();

  std::vector<Pair> pairs_;
  PairLoss loss_;
  const Mesh& mesh_;
  std::vector<std::vector<uint8_t>> all_text_;  // the targets where prompts are trained too
  std::vector<Sample> samples_;
  Passes passes_;
  int64_t nll_tokens_ = 0;
  PairLoss::Inputs inputs_;  // of all pairs, on the device; loss() fills in the scores
  Tensor nll_;

  Shape first_targets_;  // of this replica's pairs, and their end
  Tensor own_pairs_;     // their numbers
  // Each [own targets].
  Tensor sides_;  // twice the pair's place among the replica's, and 1 more if it is rejected
  Tensor is_answer_;
  Tensor is_chosen_;
};

}  // namespace onefold
