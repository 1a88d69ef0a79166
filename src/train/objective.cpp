#include "train/objective.h"

#include <ATen/ops/stack.h>

#include "train/chunked_head.h"

namespace onefold {
namespace {

using ops::TokenScores;

TokenScores transformed(const TokenScores& scores, const std::function<Tensor(const Tensor&)>& function) {
  const auto apply = [&](const Tensor& field) { return field.defined() ? function(field) : Tensor(); };
  return {apply(scores.logprobs), apply(scores.full_logprobs), apply(scores.entropy)};
}

// From each context rank's scores. All but the first get 0, through which their gradients come back.
Tensor loss_of_whole_samples(TokenObjective& objective, const MicroBatch& micro, const TokenScores& own) {
  const ops::ContextSplit& split = micro.target_split();
  if (split.group.size() == 1) return objective.loss(own, micro.share.first_target);
  Tensors fields{own.logprobs, own.full_logprobs};
  if (own.entropy.defined()) fields.push_back(own.entropy);
  const Tensor all = ops::gather_on_first(at::stack(fields, 1), split);
  if (!split.group.is_first()) return all.sum();
  fields = all.t().contiguous().unbind();
  fields.resize(3);
  return objective.loss({fields[0], fields[1], fields[2]}, micro.share.first_target);
}

// Adds the loss to `total`, and returns its gradient by each score.
TokenScores differentiate(const std::function<Tensor(const TokenScores&)>& loss_of, const TokenScores& scores,
                          const Tensor& total) {
  const c10::AutoGradMode with_graph(true);
  const TokenScores leaves =
      transformed(scores, [](const Tensor& score) { return score.detach().requires_grad_(); });
  const Tensor loss = loss_of(leaves);
  ops::backward(loss);
  total.add_(loss.detach());
  return transformed(
      leaves, [](const Tensor& leaf) { return leaf.grad().defined() ? leaf.grad().contiguous() : Tensor(); });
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
  const int64_t first = micro.first_own_target();
  const ChunkedHead head(model, micro, hidden, request());
  const auto of_whole_samples = [&](const TokenScores& own) {
    return loss_of_whole_samples(*this, micro, own);
  };
  if (!c10::GradMode::is_enabled()) return {of_whole_samples(head.scores())};

  const c10::NoGradGuard no_graph;
  const Tensor total = hidden.new_zeros({}, at::kFloat);
  std::optional<TokenScores> all_gradients;
  if (needs_whole_samples() || model.spec().is_reward_model) {
    all_gradients = differentiate(of_whole_samples, head.scores(), total);
    if (model.spec().is_reward_model)
      return {total, backpropagate_rewards(model, hidden, all_gradients->logprobs)};
  }
  // Else each chunk is differentiated while its logits are at hand.
  return {total, backpropagate_head(model, hidden, [&](Slice rows) {
            ops::ScoredLogits scorer = head.score(rows);
            const auto own = [&](const Tensor& all) { return all.narrow(0, rows.start, rows.length); };
            const auto of_chunk = [&](const TokenScores& scores) { return loss(scores, first + rows.start); };
            const TokenScores gradients = all_gradients ? transformed(*all_gradients, own)
                                                        : differentiate(of_chunk, scorer.scores(), total);
            return std::move(scorer).gradient(gradients);
          })};
}

}  // namespace onefold
