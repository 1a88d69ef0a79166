#include "train/trainer.h"

#include <ATen/ops/zeros.h>

#include "base/stop_signal.h"
#include "device/backend.h"
#include "train/chunked_head.h"
#include "train/scorer.h"

namespace onefold {

StepResult Trainer::step(Samples samples, Objective& objective, double lr, RandomKey dropout_key) {
  const std::optional<LoraSpec>& lora = model_.lora();
  const bool has_dropout = lora && lora->dropout > 0;
  const Tensor loss = at::zeros({}, backend().options().dtype(at::kFloat));
  StepResult result;
  int64_t row = 0;
  int64_t first_target = 0;

  optimizer_.clear_gradients();
  for (const Samples part : split_into_micro_batches(samples, config_.limit)) {
    throw_if_stop_requested();
    std::vector<RandomKey> dropout_keys(has_dropout ? part.size() : 0);
    for (RandomKey& key : dropout_keys) key = dropout_key / row++;
    MicroBatch micro(part, dropout_keys);
    const bool has_gradient = part.front().has_gradient;
    loss.add_(has_gradient
                  ? backpropagate(micro, objective, first_target)
                  : objective.loss(score_micro_batch(model_, micro, objective.request()), first_target));
    first_target += micro.work().scored_tokens;
    result.flops += flops_of(micro.work(), has_gradient);
  }

  result.gradient_norm = optimizer_.gradient_norm();
  result.loss = loss.item<double>();
  result.applied = std::isfinite(result.loss) && std::isfinite(result.gradient_norm);
  if (result.applied) optimizer_.update(lr, result.gradient_norm);
  return result;
}

bool Trainer::has_finite_gradient(const TokenIds& tokens) const {
  const std::vector<uint8_t> every_token(tokens.size(), 1);
  MicroBatch micro(std::vector<Sample>{{tokens, every_token}}, {});
  CrossEntropy objective(micro.work().scored_tokens);
  optimizer_.clear_gradients();
  backpropagate(micro, objective, 0);
  return std::isfinite(optimizer_.gradient_norm());
}

Tensor Trainer::backpropagate(MicroBatch& micro, Objective& objective, int64_t first_target) const {
  const c10::AutoGradMode with_graph(true);
  const Tensor hidden = model_.forward(micro.batch(), micro, {.recompute = config_.recompute})
                            .index_select(0, micro.predicting_rows);
  const ChunkedHead head(model_, hidden.detach(), micro.targets, micro.cutoffs, objective.request());
  const auto [loss, hidden_gradient] = head.backpropagate(objective, first_target);
  ops::backward(hidden, hidden_gradient);
  return loss;
}

// The backward pass costs two products for each forward one, or one where the weight is frozen.
double Trainer::flops_of(const ForwardWork& work, bool with_backward) const {
  const double forward = product_flops(model_.spec(), work) + attention_flops(model_.spec(), work);
  if (!with_backward) return forward;
  return (3 * forward) - (model_.head().trainable() ? 0 : product_flops(model_.spec(), work));
}

}  // namespace onefold
