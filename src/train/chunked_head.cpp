#include "train/chunked_head.h"

#include <ATen/ops/cat.h>

#include "ops/product.h"

namespace onefold {
namespace {

using ops::TokenScores;

TokenScores transformed(const TokenScores& scores, const std::function<Tensor(const Tensor&)>& function) {
  const auto apply = [&](const Tensor& field) { return field.defined() ? function(field) : Tensor(); };
  return {apply(scores.logprobs), apply(scores.full_logprobs), apply(scores.entropy)};
}

TokenScores concatenate(const std::vector<TokenScores>& parts) {
  const auto all = [&](Tensor TokenScores::* field) {
    Tensors tensors;
    for (const TokenScores& part : parts) tensors.push_back(part.*field);
    return tensors.front().defined() ? at::cat(tensors) : Tensor();
  };
  return {all(&TokenScores::logprobs), all(&TokenScores::full_logprobs), all(&TokenScores::entropy)};
}

// Adds the objective's loss to `total`, and returns its gradient by each score.
TokenScores differentiate(Objective& objective, const TokenScores& scores, int64_t first,
                          const Tensor& total) {
  const c10::AutoGradMode with_graph(true);
  const TokenScores leaves =
      transformed(scores, [](const Tensor& score) { return score.detach().requires_grad_(); });
  const Tensor loss = objective.loss(leaves, first);
  ops::backward(loss);
  total.add_(loss.detach());
  return transformed(leaves, [](const Tensor& leaf) { return leaf.grad(); });
}

}  // namespace

ChunkedHead::ChunkedHead(const Decoder& model, Tensor hidden, Tensor targets, Tensor cutoffs,
                         ScoreRequest request)
    : head_(model.head()),
      vocabulary_(model.vocabulary()),
      steps_(model.spec(), head_.value.element_size(), vocabulary_.group.size()),
      hidden_(std::move(hidden)),
      targets_(std::move(targets)),
      cutoffs_(std::move(cutoffs)),
      request_(request) {}

Tensor ChunkedHead::chunk_of(const Tensor& tensor, int64_t begin) const {
  return tensor.defined() ? tensor.slice(0, begin, begin + steps_.chunk) : tensor;
}

ops::ScoredLogits ChunkedHead::score_chunk(int64_t begin) const {
  return {ops::product(chunk_of(hidden_, begin), head_.value),
          chunk_of(targets_, begin),
          chunk_of(cutoffs_, begin),
          request_.temperature,
          request_.entropy,
          vocabulary_};
}

TokenScores ChunkedHead::scores() const {
  const c10::NoGradGuard no_graph;
  std::vector<TokenScores> parts;
  for (int64_t begin = 0; begin < hidden_.size(0); begin += steps_.chunk)
    parts.push_back(score_chunk(begin).scores());
  return concatenate(parts);
}

ChunkedHead::Backpropagated ChunkedHead::backpropagate(Objective& objective, int64_t first) const {
  const c10::NoGradGuard no_graph;
  Backpropagated result{hidden_.new_zeros({}, at::kFloat), hidden_.new_empty(hidden_.sizes())};
  std::optional<TokenScores> all_gradients;
  if (objective.needs_whole_samples()) all_gradients = differentiate(objective, scores(), first, result.loss);

  const auto chunk_gradient = [&](int64_t begin) {
    ops::ScoredLogits scorer = score_chunk(begin);
    const TokenScores gradients =
        all_gradients ? transformed(*all_gradients, [&](const Tensor& all) { return chunk_of(all, begin); })
                      : differentiate(objective, scorer.scores(), first + begin, result.loss);
    return std::move(scorer).gradient(gradients);
  };
  for (int64_t begin = 0; begin < hidden_.size(0); begin += steps_.span) {
    const Tensor hidden = hidden_.slice(0, begin, begin + steps_.span);
    Tensor of_logits;
    if (hidden.size(0) <= steps_.chunk) {
      of_logits = chunk_gradient(begin).to(hidden.scalar_type());
    } else {
      of_logits = hidden.new_empty({hidden.size(0), head_.value.size(0)});
      for (int64_t row = 0; row < hidden.size(0); row += steps_.chunk)
        chunk_of(of_logits, row).copy_(chunk_gradient(begin + row));
    }
    result.hidden_gradient.narrow(0, begin, hidden.size(0)).copy_(ops::multiply(of_logits, head_.value));
    if (head_.trainable()) ops::add_weight_gradient(head_.gradient, of_logits, hidden);
  }
  return result;
}

}  // namespace onefold
