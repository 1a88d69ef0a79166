#pragma once

#include "parallel/group.h"
#include "parallel/region.h"

namespace onefold::ops {

// Context parallelism: each rank of a group has consecutive rows of a pass, and no rank has two more than
// another. Where tokens mix, it has all of them instead, for some of the heads. All of this is
// differentiable.
struct ContextSplit {
  Slice part(int64_t rank) const {
    const int64_t first = rows * rank / group.size();
    return {first, (rows * (rank + 1) / group.size()) - first};
  }
  Slice own() const { return part(group.rank()); }
  Shape lengths() const;
  // A view; undefined if `all` is.
  Tensor own_rows(const Tensor& all) const;

  Group group;
  int64_t rows = 0;
};

// Each [own rows, heads, ...] -> [rows, this rank's heads of each in turn], in one exchange.
Tensor scatter_heads(const Tensors& parts, const ContextSplit& split);
// [rows, own heads, size] -> [own rows, heads, size]
Tensor gather_heads(const Tensor& heads, const ContextSplit& split);

// The ranks have held[rank] consecutive rows each -> this rank's part of them.
Tensor even_out(const Tensor& rows, const Shape& held, const ContextSplit& split);
// [own rows, ...] -> all of them on the first rank, and none on the others.
Tensor gather_on_first(const Tensor& own, const ContextSplit& split);

}  // namespace onefold::ops
