#include "model/routing.h"

#include <ATen/ops/stack.h>

namespace onefold {
namespace {

// [own tokens or experts, layers, ...]
Tensor stacked(const std::map<int64_t, Tensor>& by_layer) {
  Tensors tensors;
  for (const auto& entry : by_layer) tensors.push_back(entry.second);
  return at::stack(tensors, 1);
}

}  // namespace

Tensor Routing::choose(int64_t layer, const Tensor& scores, const ops::TokenSplit& tokens,
                       const std::function<Tensor()>& best) {
  Tensor& experts = chosen_[layer];
  if (replayed_.defined()) {
    experts = replayed_.select(1, layer).narrow(0, tokens.own().start, tokens.own().length);
  } else if (!experts.defined()) {
    experts = best();
  }
  if (balance_gradient_) {
    probability_sums_[layer] = scores.detach().sum(0);
    if (scores.requires_grad()) {
      scores.register_hook(
          [balance = balance_gradient_](const Tensor& gradient) { return gradient + *balance; });
    }
  }
  return scores.gather(1, experts);
}

Tensor Routing::own_choices() const { return stacked(chosen_).to(at::kInt); }

std::vector<ExpertId> Routing::choices(const ops::TokenSplit& tokens) const {
  const auto all = to_vector<int32_t>(ops::gather_tokens(own_choices(), tokens));
  return {all.begin(), all.end()};
}

Tensor Routing::balancing_loss(double weight, double coefficient, const ops::TokenSplit& tokens,
                               const ops::ContextSplit& context) {
  const auto over_ranks = [&](const Tensor& own) { return context.group.sum(tokens.group.sum(own)); };
  const int64_t rows = context.rows * std::ssize(chosen_);
  const Tensor mean_probabilities = over_ranks(stacked(probability_sums_).sum(1)) / rows;
  const Tensor chosen = stacked(chosen_).flatten();
  const int64_t experts = mean_probabilities.size(0);
  const Tensor counts = mean_probabilities.new_zeros({experts}).scatter_add_(
      0, chosen, mean_probabilities.new_ones(chosen.sizes()));
  const Tensor factors = over_ranks(counts) * (weight * ratio(experts, rows));
  *balance_gradient_ = factors * ratio(coefficient, rows);
  return (factors * mean_probabilities).sum() / context.group.size();
}

}  // namespace onefold
