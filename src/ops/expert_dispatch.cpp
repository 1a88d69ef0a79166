#include "ops/expert_dispatch.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/ones_like.h>

#include "ops/autograd.h"
#include "ops/choices.h"
#include "ops/collectives.h"

namespace onefold::ops {
namespace {

Tensor reordered(const Tensor& rows, const Tensor& order, const Tensor& inverse) {
  return with_gradient(
      {rows}, [&] { return Forward{rows.index_select(0, order), {}}; },
      [inverse](const Tensors& /*saved*/, const Tensor& gradient) {
        return Tensors{gradient.index_select(0, inverse)};
      });
}

}  // namespace

// Ascend sorts only floats on its fast cores, and scatters and divides no int64 there.
ExpertDispatch::ExpertDispatch(const Tensor& chosen, int64_t experts, const Group& group) : group_(group) {
  const Tensor by_expert =
      std::get<1>(chosen.flatten().to(at::kFloat).sort(/*stable=*/true, 0, /*descending=*/false));
  token_of_row_ = by_expert.to(at::kInt).div(chosen.size(1), "floor");
  places_ = inverse_permutation(by_expert).view(chosen.sizes());
  const Tensor counts =
      chosen.new_zeros({experts}, at::kInt).scatter_add_(0, chosen.flatten(), at::ones_like(token_of_row_));
  if (group.size() == 1) {
    ends_ = counts.cumsum(0, at::kInt);
  } else {
    agree_on_rows(counts);
  }
}

// An all-to-all needs its sizes on the host.
void ExpertDispatch::agree_on_rows(const Tensor& counts) {
  const int64_t ranks = group_.size();
  const int64_t own_experts = counts.size(0) / ranks;
  const Shape equal_parts(ranks, own_experts);
  const Tensors on_host = at::cat({counts, group_.all_to_all(counts, equal_parts, equal_parts)})
                              .cpu()
                              .view({2, ranks, own_experts})
                              .unbind();
  const Tensor& arriving = on_host[1];
  sent_ = to_vector<int64_t>(on_host[0].sum(1));
  received_ = to_vector<int64_t>(arriving.sum(1));
  ends_ = to_tensor(to_vector<int32_t>(arriving.sum(0).cumsum(0)), counts.device());

  const auto lengths = to_vector<int32_t>(arriving);
  const auto row_ends = to_vector<int32_t>(arriving.flatten().cumsum(0));
  std::vector<int32_t> order(row_ends.back());
  std::vector<int32_t> inverse(order.size());
  for (int32_t expert = 0, next = 0; expert < own_experts; ++expert) {
    for (int64_t run = expert; run < ranks * own_experts; run += own_experts) {
      for (int32_t row = row_ends[run] - lengths[run]; row < row_ends[run]; ++row) {
        order[next] = row;
        inverse[row] = next++;
      }
    }
  }
  arrivals_by_expert_ = to_tensor(order, counts.device());
  experts_by_arrival_ = to_tensor(inverse, counts.device());
}

Tensor ExpertDispatch::to_experts(const Tensor& tokens, const std::function<void()>& meanwhile) const {
  const Tensor rows =
      exchange_rows(repeat_for_choices(tokens, token_of_row_, places_), group_, sent_, received_, meanwhile);
  return group_.size() == 1 ? rows : reordered(rows, arrivals_by_expert_, experts_by_arrival_);
}

Tensor ExpertDispatch::combine(const Tensor& outputs, const Tensor& weights) const {
  if (group_.size() == 1) return sum_choices(outputs, places_, weights);
  const Tensor by_rank = reordered(outputs, experts_by_arrival_, arrivals_by_expert_);
  // NOLINTNEXTLINE(readability-suspicious-call-argument): the way back
  return sum_choices(exchange_rows(by_rank, group_, received_, sent_), places_, weights);
}

}  // namespace onefold::ops
