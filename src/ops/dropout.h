#pragma once

#include "ops/keyed_noise.h"

namespace onefold::ops {

// input [tokens, features]; row_keys [tokens], int32. The same keys give the same mask, so the op is also
// its own gradient and stores nothing. A shard of the features says where it starts, and gets its part of the
// whole mask.
Tensor dropout(const Tensor& input, const Tensor& row_keys, double probability, int64_t first_feature = 0);
Tensor dropout_reference(const Tensor& input, const Tensor& row_keys, double probability,
                         int64_t first_feature = 0);

// An element is dropped if its noise is below this.
inline int32_t dropout_threshold(double probability) {
  return static_cast<int32_t>(probability * kNoiseRange);
}

}  // namespace onefold::ops
