#include "ops/expert_dispatch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>

#include "ops/collectives.h"
#include "ops/rows.h"

namespace onefold::ops {
namespace {

// Here and below, the values that are scattered or divided are not int64, which Ascend leaves to its slow
// general cores.
Tensor inverse_of(const Tensor& permutation) {
  const Tensor places = at::arange(permutation.size(0), permutation.options().dtype(at::kInt));
  return places.new_empty(places.sizes()).scatter_(0, permutation, places);
}

}  // namespace

ExpertDispatch::ExpertDispatch(const Tensor& chosen, int64_t experts, const Group& group)
    : group_(group),
      per_token_(chosen.size(1)),
      // As floats, which Ascend sorts on the device.
      by_expert_(
          std::get<1>(chosen.flatten().to(at::kFloat).sort(/*stable=*/true, 0, /*descending=*/false))) {
  const Tensor counts = chosen.new_zeros({experts}, at::kInt)
                            .scatter_add_(0, chosen.flatten(), at::ones_like(by_expert_, at::kInt));
  if (group.size() == 1) {
    ends_ = counts.cumsum(0, at::kInt);
  } else {
    agree_on_rows(counts);
  }
}

// An all-to-all needs its sizes on the host, so this waits for the device.
void ExpertDispatch::agree_on_rows(const Tensor& counts) {
  const int64_t ranks = group_.size();
  const int64_t own_experts = counts.size(0) / ranks;
  const Shape equal_parts(ranks, own_experts);
  const Tensor arriving =
      group_.all_to_all(counts, equal_parts, equal_parts).cpu().view({ranks, own_experts});
  sent_ = to_vector<int64_t>(counts.view({ranks, own_experts}).sum(1));
  received_ = to_vector<int64_t>(arriving.sum(1));
  ends_ = arriving.sum(0).cumsum(0, at::kInt).to(counts.device());

  const auto lengths = to_vector<int64_t>(arriving);
  const auto row_ends = to_vector<int64_t>(arriving.flatten().cumsum(0));
  std::vector<int64_t> order;
  order.reserve(row_ends.back());
  for (int64_t expert = 0; expert < own_experts; ++expert) {
    for (int64_t run = expert; run < ranks * own_experts; run += own_experts) {
      for (int64_t row = row_ends[run] - lengths[run]; row < row_ends[run]; ++row) order.push_back(row);
    }
  }
  arrivals_by_expert_ = to_tensor(order, counts.device());
}

Tensor ExpertDispatch::to_experts(const Tensor& tokens) const {
  Tensor rows = gather_rows(tokens, by_expert_.to(at::kInt).div(per_token_, "floor"));
  if (group_.size() == 1) return rows;
  return exchange_rows(rows, group_, sent_, received_).index_select(0, arrivals_by_expert_);
}

Tensor ExpertDispatch::combine(const Tensor& outputs, const Tensor& weights) const {
  Tensor rows = outputs;
  if (group_.size() > 1) {
    // NOLINTNEXTLINE(readability-suspicious-call-argument): the way back
    rows = exchange_rows(rows.index_select(0, inverse_of(arrivals_by_expert_)), group_, received_, sent_);
  }
  // A sum over a dimension has a fixed order, which an index_add on an accelerator has not.
  const Tensor by_token =
      rows.index_select(0, inverse_of(by_expert_)).view({weights.size(0), per_token_, rows.size(1)});
  return (by_token * weights.unsqueeze(2)).sum(1).to(outputs.scalar_type());
}

}  // namespace onefold::ops
