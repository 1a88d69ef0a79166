#include "train/trainer.h"

#include <ATen/ops/zeros.h>

#include "device/backend.h"
#include "train/pipeline.h"

namespace onefold {

void Trainer::accumulate(const Passes& passes, Objective& objective, RandomKey dropout_key, bool is_last) {
  const std::optional<LoraSpec>& lora = model_.lora();
  add_gradient(passes,
               {objective, lora && lora->dropout > 0 ? std::optional(dropout_key) : std::nullopt, is_last});
}

Passes Trainer::own_passes(Samples all) const {
  const Group& replicas = model_.mesh()[Axis::kData];
  return Passes::of(all, deal(all, config_.limit, replicas.size())[replicas.rank()]);
}

StepResult Trainer::apply(double lr, double scale) {
  StepResult result = sum_over_ranks(scale);
  result.applied = std::isfinite(result.loss) && std::isfinite(result.gradient_norm);
  if (result.applied) optimizer_.update(lr, result.gradient_norm, scale);
  return result;
}

double Trainer::gradient_norm_on(const TokenIds& tokens) {
  const std::vector<uint8_t> every_token(tokens.size(), 1);
  CrossEntropy objective(std::ssize(tokens) - 1);
  totals_ = {};
  add_gradient(own_passes(std::vector<Sample>{{tokens, every_token}}), {objective, {}, /*is_last=*/true});
  return sum_over_ranks(1).gradient_norm;
}

void Trainer::add_gradient(const Passes& passes, const Part& part) {
  if (!totals_.loss.defined()) {
    optimizer_.clear_gradients();
    totals_.loss = at::zeros({}, backend().options().dtype(at::kFloat));
    totals_.balancing_loss = totals_.loss.clone();
  }
  const c10::AutoGradMode with_graph(passes.has_gradient);
  run_passes(passes, part);
}

StepResult Trainer::sum_over_ranks(double scale) {
  const Totals totals = std::exchange(totals_, {});
  const Mesh& mesh = model_.mesh();
  const double gradient_norm = optimizer_.gradient_norm();
  if (config_.balancing_coefficient != 0) mesh[Axis::kPipeline].sum(totals.balancing_loss);
  const Tensor sums = totals.loss.new_full({3}, totals.flops);
  sums[0].copy_(totals.loss);
  sums[1].copy_(totals.balancing_loss);
  const auto values = to_vector<double>(mesh.sum_over_replicas(sums));
  return {.loss = scale * values[0],
          .balancing_loss = values[1],
          .gradient_norm = scale * gradient_norm,
          .flops = values[2]};
}

void Trainer::run_passes(const Passes& passes, const Part& part) {
  Objective& objective = part.objective;
  const bool balances = config_.balancing_coefficient != 0 && model_.layers_with_experts() > 0;
  const auto forward = [&](MicroBatch& micro, const Tensor& input, bool is_last_pass) {
    ForwardOptions options{.recompute = config_.recompute};
    if (is_last_pass && part.is_last)
      options.on_gradients = [this](int64_t layer) { optimizer_.start_summing(layer); };
    if (balances) micro.routing.track_balance();
    Tensor output = model_.forward(micro.batch(), micro, options, input);
    if (balances) {
      const double weight = ratio(count_tokens(micro.share.samples), passes.all_tokens) *
                            ratio(model_.layers_with_experts(), model_.spec().layers_with_experts());
      totals_.balancing_loss += micro.routing.balancing_loss(
          weight, config_.balancing_coefficient, model_.split_of(micro.batch()), micro.token_split());
    }
    totals_.flops += ratio(flops_of(micro.work()), model_.mesh().layout().context);
    return output;
  };
  const auto head = [&](MicroBatch& micro, const Tensor& hidden) {
    const HeadResult result = objective.apply(model_, micro, hidden);
    totals_.loss += result.loss;
    return result.hidden_gradient;
  };
  run_pipeline(model_, passes.shares(), {forward, head}, part.dropout_key);
}

// The backward pass costs two products for each forward one, or one where the weight is frozen.
double Trainer::flops_of(const ForwardWork& work) const {
  const double forward = product_flops(model_.spec(), work) + mixing_flops(model_.spec(), work);
  if (!c10::GradMode::is_enabled()) return forward;
  return (3 * forward) - (model_.lora() ? product_flops(model_.spec(), work) : 0);
}

}  // namespace onefold
