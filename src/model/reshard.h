#pragma once

#include "model/parameter.h"
#include "parallel/redistribute.h"

namespace onefold {

// Every rank makes each of these calls, and each call of the source.

// Copies a model's weights into the same model under another layout of the same ranks.
void reshard(const Parameters& from, const Parameters& to, int64_t bucket_bytes = kBucketBytes);

// Gathers what it is asked for on the leader. The other ranks get an undefined tensor.
WeightSource gathered_weights(const Parameters& parameters);

}  // namespace onefold
