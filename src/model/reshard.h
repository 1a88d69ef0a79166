#pragma once

#include "model/parameter.h"
#include "parallel/redistribute.h"

namespace onefold {

// Every rank makes each of these calls, and each call of the source.

// A model on consecutive ranks of a group. Ranks that are not among them have its outline.
struct PlacedModel {
  const Parameters& parameters;
  int64_t first_rank = 0;
};

// Copies a model's weights, or those of one kind, into the same model under another layout, on the same ranks
// or on others. It is planned once, and serves any models with those layouts.
class Resharding {
 public:
  Resharding(const Group& group, const PlacedModel& from, const PlacedModel& to,
             std::optional<ParameterKind> kind = {}, int64_t bucket_bytes = kBucketBytes);

  void run(const Parameters& from, const Parameters& to) const;

 private:
  std::optional<ParameterKind> kind_;
  Redistribution plan_;
};

// Gathers what it is asked for on the leader. The other ranks get an undefined tensor.
WeightSource gathered_weights(const Parameters& parameters);

}  // namespace onefold
