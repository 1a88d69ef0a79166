#pragma once

#include "parallel/group.h"

namespace onefold::ops {

// Brings each token to the experts that it chose, which the ranks of `group` hold in equal consecutive
// shares, and their outputs back. Every rank takes part, also with no token or with idle experts.
class ExpertDispatch {
 public:
  // chosen [tokens, experts per token], int64. On several ranks, this waits for the device, and nothing else
  // does.
  ExpertDispatch(const Tensor& chosen, int64_t experts, const Group& group);

  // [tokens, hidden] -> the rows for this rank's experts, expert after expert. `meanwhile` runs while they
  // travel, and its backward pass while their gradients do.
  Tensor to_experts(const Tensor& tokens, const std::function<void()>& meanwhile = [] {}) const;
  // [own experts], int32: where each one's rows end.
  const Tensor& ends() const { return ends_; }
  // The experts' outputs, and weights [tokens, experts per token], fp32 -> their weighted sums [tokens,
  // hidden].
  Tensor combine(const Tensor& outputs, const Tensor& weights) const;

 private:
  void agree_on_rows(const Tensor& counts);

  Group group_;
  // Of the rows that leave this rank, which are in order of their experts.
  Tensor token_of_row_;
  Tensor places_;
  Shape sent_;  // rows, by rank
  Shape received_;
  // Rows arrive rank after rank. Both are undefined on one rank.
  Tensor arrivals_by_expert_;
  Tensor experts_by_arrival_;
  Tensor ends_;
};

}  // namespace onefold::ops
