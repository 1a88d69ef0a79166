#pragma once

#include "ops/divergence.h"
#include "rl/policy_objective.h"
#include "rl/teacher.h"

namespace onefold {

// The divergence from a teacher over the whole vocabulary, as a mean over tokens. Both heads are walked
// together, a chunk at a time.
class DistillObjective final : public Objective {
 public:
  // Runs the teacher on the replica's samples.
  DistillObjective(const Dealt& own, const Teacher& teacher, double beta, double temperature,
                   int64_t divisor);

  HeadResult apply(const Decoder& model, const MicroBatch& micro, const Tensor& hidden) override;
  // As PolicyObjective's.
  MetricSums metric_sums(const Mesh& mesh) const;

 private:
  const Teacher& teacher_;
  ops::DivergenceRule rule_;
  int64_t divisor_;
  Tensor teacher_hidden_;
  Tensor metric_sums_;
};

}  // namespace onefold
