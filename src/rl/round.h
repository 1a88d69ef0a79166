#pragma once

#include "rl/policy_objective.h"
#include "train/shares.h"

namespace onefold {

class Decoder;

// The samples that one version of the weights produced, while they are being trained on.
class Round {
 public:
  // An optimizer step's share. Both lists leave out the same samples.
  struct Step {
    std::vector<const Experience*> experiences;
    std::vector<Sample> samples;
  };

  struct Rules {
    int64_t samples_per_step = 0;
    bool mask_truncated = false;
    bool advantage_only = false;  // the loss has no other term, so an advantage of 0 gives no gradient
  };

  Round(std::vector<Trajectory> trajectories, Json metrics, const Rules& rules);

  // A checkpoint in mid-round holds the round, since the weights that sampled it are gone.
  Json to_json() const;
  static Round from_json(const Json& saved, const Rules& rules);

  // Call both before the first update. Only the steps after the first need old log-probs.
  void measure_old_logprobs(const Decoder& policy, const MicroBatchLimit& limit, double temperature);
  // `reference` routes for itself, and any adapter of it is left out.
  void measure_reference_logprobs(const Decoder& reference, const MicroBatchLimit& limit, double temperature);

  // Without the samples whose reward failed and, if the rules say so, those that were cut off.
  Step step(int64_t index) const;
  const Json& metrics() const { return metrics_; }

 private:
  bool is_trained(const Trajectory& trajectory) const;
  void measure(int64_t first_sample, std::vector<float> Experience::* field,
               const std::function<Tensor(Samples)>& score);

  std::vector<Experience> experiences_;
  Json metrics_;
  Rules rules_;
};

}  // namespace onefold
