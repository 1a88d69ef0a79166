#include "train/objective.h"

#include "train/chunked_head.h"

namespace onefold {
namespace {

using ops::TokenScores;

TokenScores transformed(const TokenScores& scores, const std::function<Tensor(const Tensor&)>& function) {
  const auto apply = [&](const Tensor& field) { return field.defined() ? function(field) : Tensor(); };
  return {apply(scores.logprobs), apply(scores.full_logprobs), apply(scores.entropy)};
}

// Adds the objective's loss to `total`, and returns its gradient by each score.
TokenScores differentiate(TokenObjective& objective, const TokenScores& scores, int64_t first,
                          const Tensor& total) {
  const c10::AutoGradMode with_graph(true);
  const TokenScores leaves =
      transformed(scores, [](const Tensor& score) { return score.detach().requires_grad_(); });
  const Tensor loss = objective.loss(leaves, first);
  ops::backward(loss);
  total.add_(loss.detach());
  return transformed(leaves, [](const Tensor& leaf) { return leaf.grad(); });
}

// Every rank of a tensor group has the whole of this head, and their gradients are summed.
Tensor backpropagate_rewards(const Decoder& model, const Tensor& hidden, const Tensor& by_reward) {
  if (!model.mesh()[Axis::kTensor].is_first()) return hidden.new_zeros(hidden.sizes());
  const ops::Weight& head = model.head();
  const Tensor column = by_reward.unsqueeze(1);
  if (head.trainable()) head.gradient.add_((column * hidden).sum(0));
  return (column * head.value).to(hidden.scalar_type());
}

}  // namespace

HeadResult TokenObjective::apply(const Decoder& model, const MicroBatch& micro, const Tensor& hidden) {
  const int64_t first = micro.share.first_target;
  const ChunkedHead head(model, micro, hidden, request());
  if (!c10::GradMode::is_enabled()) return {loss(head.scores(), first)};

  const c10::NoGradGuard no_graph;
  const Tensor total = hidden.new_zeros({}, at::kFloat);
  std::optional<TokenScores> all_gradients;
  if (needs_whole_samples() || model.spec().is_reward_model) {
    all_gradients = differentiate(*this, head.scores(), first, total);
    if (model.spec().is_reward_model)
      return {total, backpropagate_rewards(model, hidden, all_gradients->logprobs)};
  }
  // Else each chunk is differentiated while its logits are at hand.
  return {total, backpropagate_head(model, hidden, [&](Slice rows) {
            ops::ScoredLogits scorer = head.score(rows);
            const auto own = [&](const Tensor& all) { return all.narrow(0, rows.start, rows.length); };
            const TokenScores gradients =
                all_gradients ? transformed(*all_gradients, own)
                              : differentiate(*this, scorer.scores(), first + rows.start, total);
            return std::move(scorer).gradient(gradients);
          })};
}

}  // namespace onefold
