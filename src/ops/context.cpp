#include "ops/context.h"

#include <numeric>

#include <ATen/ops/cat.h>

#include "ops/collectives.h"

namespace onefold::ops {
namespace {

// Between two ways in which the ranks hold consecutive rows.
Tensor move_rows(const Tensor& rows, const Shape& from, const Shape& to, const Group& group) {
  const auto shared_with_each = [&](const Shape& own, const Shape& others) {
    const int64_t first = std::reduce(own.begin(), own.begin() + group.rank());
    const int64_t last = first + own[group.rank()];
    Shape counts;
    for (int64_t begin = 0; const int64_t length : others) {
      counts.push_back(std::clamp(begin + length, first, last) - std::clamp(begin, first, last));
      begin += length;
    }
    return counts;
  };
  return exchange_rows(rows, group, shared_with_each(from, to), shared_with_each(to, from));
}

}  // namespace

Shape ContextSplit::lengths() const {
  Shape all;
  for (int64_t rank = 0; rank < group.size(); ++rank) all.push_back(part(rank).length);
  return all;
}

Tensor ContextSplit::own_rows(const Tensor& all) const {
  return all.defined() && group.size() > 1 ? all.narrow(0, own().start, own().length) : all;
}

Tensor scatter_heads(const Tensors& parts, const ContextSplit& split) {
  const int64_t ranks = split.group.size();
  Tensors by_rank;
  for (const Tensor& part : parts)
    by_rank.push_back(part.flatten(1).unflatten(1, {ranks, -1}).transpose(0, 1));
  return exchange_rows(at::cat(by_rank, 2).flatten(0, 1), split.group, Shape(ranks, split.own().length),
                       split.lengths());
}

Tensor gather_heads(const Tensor& heads, const ContextSplit& split) {
  const int64_t ranks = split.group.size();
  return exchange_rows(heads, split.group, split.lengths(), Shape(ranks, split.own().length))
      .unflatten(0, {ranks, -1})
      .transpose(0, 1)
      .flatten(1, 2);
}

Tensor even_out(const Tensor& rows, const Shape& held, const ContextSplit& split) {
  return split.rows == 0 ? rows : move_rows(rows, held, split.lengths(), split.group);
}

Tensor gather_on_first(const Tensor& own, const ContextSplit& split) {
  Shape wanted(split.group.size());
  wanted.front() = split.rows;
  return move_rows(own, split.lengths(), wanted, split.group);
}

}  // namespace onefold::ops
