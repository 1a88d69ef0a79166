#pragma once

#include "data/encoder.h"
#include "parallel/mesh.h"
#include "rl/experience.h"

namespace onefold {

// A round's samples, while they are being trained on. The leader has them, and sends each replica only those
// that it computes; what the other ranks add is never read. Every rank makes each call.
class Round {
 public:
  // Of an optimizer step, or of a part of one.
  struct Step {
    // Over all replicas. The first three also count the samples that need no pass.
    struct Totals {
      int64_t samples = 0;
      int64_t targets = 0;
      int64_t tokens = 0;
      int64_t passed_targets = 0;
      int64_t passed_tokens = 0;
      bool has_gradient = false;
      double other_surprise = 0;  // minus the sampler's log-probs, summed over the targets with no pass
    };

    static auto fields(auto& self) { return std::tie(self.own, self.totals, self.probe); }

    Dealt own;
    Totals totals;
    // Of the sample with the most targets.
    Example probe;
  };

  struct Rules {
    int64_t samples_per_step = 0;
    bool mask_truncated = false;
    bool advantage_only = false;  // the loss has no other term, so an advantage of 0 gives no gradient
    bool needs_rewards = true;    // else only a failed episode is left out
    int64_t epochs = 1;
  };
  // [streams, targets], on the last pipeline stage.
  using Score = std::function<Tensor(const Dealt&)>;

  Round(const Rules& rules, const Mesh& mesh, const MicroBatchLimit& limit,
        std::vector<Experience> saved = {});

  void add(const std::vector<AnswerGroup>& groups);
  // Those of the samples that were added last, once they are known.
  void set_advantages(const std::vector<AnswerGroup>& groups);
  const std::vector<Experience>& experiences() const { return experiences_; }
  // An episode is one sample, however many branches it has.
  int64_t size() const { return std::ssize(first_branches_); }
  int64_t samples_per_step() const { return rules_.samples_per_step; }

  // Those before it are trained only in the first step, whose policy is still the old one.
  int64_t first_of_later_steps() const { return rules_.epochs > 1 ? 0 : rules_.samples_per_step; }

  // Lists of experiences, by their numbers in the round: those of these samples that are trained, and those
  // that need a pass in a step after the first.
  Shape trained(int64_t first_sample, int64_t end) const;
  Shape passed_in_later_steps() const;
  // With those that are cut off and masked, which still count in their group's mean.
  Shape rewarded(int64_t first_sample, int64_t end) const;
  std::vector<Experience*> select(const Shape& numbers);
  // The sample that an experience is a branch of.
  int64_t sample_of(int64_t experience) const;

  // Has the replicas score these experiences, and keeps the results as these streams. Only the policy can use
  // the routes that the sampler recorded.
  void measure(const Shape& numbers, const std::vector<std::string>& streams, bool with_routes,
               const Score& score);

  // As far as it is here, from the round's sample `first_sample` on. Without the samples whose reward failed
  // and, if the rules say so, those that were cut off. A sample with no gradient needs no pass; but if none
  // has one and the step `needs_metrics`, the first group gets a forward pass.
  Step step(int64_t index, bool needs_metrics, int64_t first_sample = 0) const;

  void set_metrics(Json metrics) { metrics_ = std::move(metrics); }
  const Json& metrics() const { return metrics_; }

 private:
  void number_samples(int64_t first_experience);
  Shape needing_passes(const Shape& trained, bool needs_metrics) const;
  bool has_gradient(int64_t sample) const;
  std::vector<Sample> samples_of(const Shape& numbers) const;
  std::vector<Hand> hands_of(const Shape& numbers) const;
  Dealt copy_of(const Hand& hand, bool with_routes) const;

  std::vector<Experience> experiences_;
  Shape first_branches_;  // by sample
  Json metrics_;
  Rules rules_;
  const Mesh& mesh_;
  MicroBatchLimit limit_;
};

}  // namespace onefold
