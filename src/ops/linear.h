#pragma once

#include "ops/autograd.h"

namespace onefold::ops {

// Adds scale * dropout(input) A^T B^T to a range of a linear op's outputs.
struct LowRankUpdate {
  Weight a;  // [rank, in]
  Weight b;  // [width of the range, rank]
  int64_t first_output = 0;
  double scale = 1;
  double dropout = 0;
  Tensor dropout_keys;      // [tokens], int32; undefined for no dropout
  int64_t first_input = 0;  // of this rank's shard of the inputs
};

// input [tokens, in], weight [out, in], bias [out] or empty -> [tokens, out].
Tensor linear(const Tensor& input, const Weight& weight, const Weight& bias,
              const std::vector<LowRankUpdate>& updates);

}  // namespace onefold::ops
