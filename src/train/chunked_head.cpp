#include "train/chunked_head.h"

#include <ATen/ops/cat.h>

#include "ops/product.h"

namespace onefold {
namespace {

ops::TokenScores concatenate(const std::vector<ops::TokenScores>& parts) {
  using ops::TokenScores;
  const auto all = [&](Tensor TokenScores::* field) {
    Tensors tensors;
    for (const TokenScores& part : parts) tensors.push_back(part.*field);
    return tensors.front().defined() ? at::cat(tensors) : Tensor();
  };
  return {all(&TokenScores::logprobs), all(&TokenScores::full_logprobs), all(&TokenScores::entropy)};
}

HeadSteps steps_of(const Decoder& model) {
  return {model.spec(), model.head().value.element_size(), model.vocabulary().group.size()};
}

// The head takes a chunk of rows at a time, so that a batch's logits never exist at once.
std::vector<Slice> head_chunks(const Decoder& model, int64_t rows) {
  const int64_t chunk = steps_of(model).chunk;
  std::vector<Slice> chunks;
  for (int64_t begin = 0; begin < rows; begin += chunk)
    chunks.push_back({begin, std::min(chunk, rows - begin)});
  return chunks;
}

}  // namespace

Tensor backpropagate_head(const Decoder& model, const Tensor& hidden,
                          const std::function<Tensor(Slice rows)>& logits_gradient) {
  const c10::NoGradGuard no_graph;
  const ops::Weight& head = model.head();
  const HeadSteps steps = steps_of(model);
  Tensor result = hidden.new_empty(hidden.sizes());
  for (int64_t begin = 0; begin < hidden.size(0); begin += steps.span) {
    const Tensor span = hidden.slice(0, begin, begin + steps.span);
    const int64_t rows = span.size(0);
    Tensor of_logits;
    if (rows <= steps.chunk) {
      of_logits = logits_gradient({begin, rows}).to(hidden.scalar_type());
    } else {
      of_logits = hidden.new_empty({rows, head.value.size(0)});
      for (const Slice chunk : head_chunks(model, rows))
        of_logits.narrow(0, chunk.start, chunk.length)
            .copy_(logits_gradient({begin + chunk.start, chunk.length}));
    }
    result.narrow(0, begin, rows).copy_(ops::multiply(of_logits, head.value));
    if (head.trainable()) ops::add_weight_gradient(head.gradient, of_logits, span);
  }
  return result;
}

ops::ScoredLogits ChunkedHead::score(Slice rows) const {
  const auto own = [&](const Tensor& all) {
    return all.defined() ? all.narrow(0, rows.start, rows.length) : all;
  };
  return {ops::product(own(hidden_), model_.head().value),
          own(micro_.targets),
          own(micro_.cutoffs),
          request_.temperature,
          request_.entropy,
          model_.vocabulary()};
}

ops::TokenScores ChunkedHead::scores() const {
  const c10::NoGradGuard no_graph;
  if (hidden_.size(0) == 0) {
    const Tensor none = hidden_.new_empty({0}, at::kFloat);
    return {none, none, request_.entropy ? none : Tensor()};
  }
  if (model_.spec().is_reward_model) {
    const Tensor rewards = (hidden_.to(at::kFloat) * model_.head().value).sum(1);
    return {rewards, rewards};
  }
  std::vector<ops::TokenScores> parts;
  for (const Slice rows : head_chunks(model_, hidden_.size(0))) parts.push_back(score(rows).scores());
  return concatenate(parts);
}

}  // namespace onefold
