#pragma once

#include "base/json.h"

namespace onefold {

// From good to bad. Suspect weights are saved, but push out no healthy ones; dead ones are not saved.
enum class Health : uint8_t { kHealthy, kSuspect, kDead };

// What a run knows of its own health. A checkpoint keeps it.
struct HealthRecord {
  static HealthRecord from_json(const Json& saved);
  Json to_json() const;

  // Over the healthy steps. Surprise is nats per token: the loss in SFT, the chosen answers' in DPO, and the
  // entropy in RL.
  double healthy_steps = 0;
  double surprise_sum = 0;
  double reward_sum = 0;
  double reward_squares = 0;
  int64_t unhealthy_streak = 0;
  int64_t dead_streak = 0;
  int64_t healthy_checkpoint = 0;  // the step of the last; 0 for none
};

// Tells a run that has diverged, though its numbers are finite, by its own past and by a blind guess at a
// token.
class HealthJudge {
 public:
  HealthJudge(HealthRecord& record, int64_t vocabulary);

  Health of_step(const Json& metrics) const;
  // A policy that is sure of every token has either learnt its task or blown up. Only of_weights() can tell.
  static bool is_too_sure(const Json& metrics);
  // By their mean negative log-prob on tokens that they were just trained on.
  Health of_weights(double surprise) const;
  void record(const Json& metrics, Health health);

 private:
  double usual_surprise() const;
  Health of_surprise(double surprise, double least_suspect) const;
  bool has_reward_collapsed(const Json& metrics) const;

  HealthRecord& record_;
  double blind_guess_;
};

}  // namespace onefold
