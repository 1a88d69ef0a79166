#pragma once

#include "ops/autograd.h"

namespace onefold::ops {

// Adds scale x B A to each group's matrix.
struct GroupedUpdate {
  Weight a;  // [groups, rank, in]; without a value for no update
  Weight b;  // [groups, out, rank]
  double scale = 1;
};

// A product for each group of consecutive rows, with that group's matrix. Groups may be empty.
// input [rows, in], weight [groups, out, in], ends [groups], int32, rising to `rows` -> [rows, out].
Tensor grouped_linear(const Tensor& input, const Weight& weight, const Tensor& ends,
                      const GroupedUpdate& update = {});

}  // namespace onefold::ops
