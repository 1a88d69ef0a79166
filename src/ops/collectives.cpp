#include "ops/collectives.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "ops/autograd.h"
#include "ops/rows.h"

namespace onefold::ops {
namespace {

int64_t block_rows(const TokenSplit& split) { return ceil_div(split.tokens, split.group.size()); }

Tensor gather(const Tensor& own, const TokenSplit& split) {
  return split.group.all_gather(padded_to(own, block_rows(split))).narrow(0, 0, split.tokens);
}

Tensor sum_and_scatter(const Tensor& partial, const TokenSplit& split) {
  Shape shape = partial.sizes().vec();
  shape[0] = block_rows(split);
  const Tensor block = partial.new_empty(shape);
  split.group.start_reduce_scatter(block, padded_to(partial, shape[0] * split.group.size()))();
  return block.narrow(0, 0, split.own().length);
}

using Collective = Tensor(const Tensor&, const TokenSplit&);

Tensor with_adjoint(const Tensor& input, const TokenSplit& split, Collective* forward, Collective* adjoint) {
  if (split.group.size() == 1) return input;
  return with_gradient(
      {input}, [&] { return Forward{forward(input, split), {}}; },
      [split, adjoint](const Tensors& /*saved*/, const Tensor& gradient) {
        return Tensors{adjoint(gradient, split)};
      });
}

}  // namespace

Tensor gather_tokens(const Tensor& own, const TokenSplit& split) {
  return with_adjoint(own, split, gather, sum_and_scatter);
}

Tensor sum_and_scatter_tokens(const Tensor& partial, const TokenSplit& split) {
  return with_adjoint(partial, split, sum_and_scatter, gather);
}

EngineRows::EngineRows(const Group& engine, int64_t tensor_ranks, const at::TensorOptions& options)
    : engine_(engine), replicas_(engine.size() / tensor_ranks), replica_(engine.rank() / tensor_ranks) {
  if (replicas_ == 1) return;
  is_own_ = (at::arange(replicas_) == replica_).view({-1, 1, 1}).to(options.device());
  zero_ = at::zeros({1}, options);
}

Tensor EngineRows::own(const Tensor& all) const { return all.chunk(replicas_)[replica_]; }

Tensor EngineRows::sum_of_own(const Tensor& partial) const {
  return engine_.sum(replicas_ == 1 ? partial : partial.where(is_own_, zero_).flatten(0, 1));
}

// Autograd takes the latest op first. So with one op to start the exchange and one to end it, the backward
// pass of `meanwhile` falls between the two as well.
Tensor exchange_rows(const Tensor& rows, const Group& group, const Shape& sent, const Shape& received,
                     const std::function<void()>& meanwhile) {
  if (group.size() == 1) {
    meanwhile();
    return rows;
  }
  const auto transit = std::make_shared<Group::Transit>();
  const auto start = [&] {
    *transit = group.start_all_to_all(rows, sent, received);
    return Forward{transit->rows.variable_data(), {}};
  };
  const auto finish = [transit] { return std::exchange(*transit, {}).arrived(); };
  const Tensor arriving = with_gradient(
      {rows}, start,
      [finish](const Tensors& /*saved*/, const Tensor& /*gradient*/) { return Tensors{finish()}; });
  meanwhile();
  return with_gradient(
      {arriving}, [&] { return Forward{finish(), {}}; },
      [transit, group, sent, received](const Tensors& /*saved*/, const Tensor& gradient) {
        // NOLINTNEXTLINE(readability-suspicious-call-argument): the gradient goes the other way
        *transit = group.start_all_to_all(gradient, received, sent);
        return Tensors{gradient};
      });
}

}  // namespace onefold::ops
