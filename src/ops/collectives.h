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

// In a decode step every rank of an engine holds the rows of all its tensor groups, which have equally many.
// So each runs its own experts on them, and a branch ends in one sum. None of this is differentiable.
class EngineRows {
 public:
  EngineRows(const Group& engine, int64_t tensor_ranks, const at::TensorOptions& options);

  const Group& ranks() const { return engine_; }
  // [all rows, ...] -> a view of this tensor group's.
  Tensor own(const Tensor& all) const;
  // This rank's term of a sum, [own rows, hidden] -> the sums of every tensor group, [all rows, hidden].
  Tensor sum_of_own(const Tensor& partial) const;

 private:
  Group engine_;
  int64_t replicas_;
  int64_t replica_;
  Tensor is_own_;  // [replicas, 1, 1]
  Tensor zero_;
};

// Group::all_to_all, with a gradient. `meanwhile` runs while the rows travel.
Tensor exchange_rows(
    const Tensor& rows, const Group& group, const Shape& sent, const Shape& received,
    const std::function<void()>& meanwhile = [] {});

}  // namespace onefold::ops
