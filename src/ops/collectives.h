#pragma once

#include "parallel/group.h"
#include "parallel/region.h"

namespace onefold::ops {

// Sequence parallelism: between the layers, each rank of a tensor group has a block of the batch's tokens.
// A rank's block may be short or empty.
struct TokenSplit {
  Slice own() const { return block_of(tokens, group.rank(), group.size()); }

  Group group;
  int64_t tokens = 0;
};

// Each of these two is the other's gradient.
// [own tokens, ...] -> [tokens, ...]
Tensor gather_tokens(const Tensor& own, const TokenSplit& split);
// Each rank's term of a sum, [tokens, ...] -> the sum's [own tokens, ...].
Tensor sum_and_scatter_tokens(const Tensor& partial, const TokenSplit& split);

// Group::all_to_all, with a gradient.
Tensor exchange_rows(const Tensor& rows, const Group& group, const Shape& sent, const Shape& received);

}  // namespace onefold::ops
