#include "model/experts.h"

#include "ops/expert_dispatch.h"
#include "ops/grouped_linear.h"
#include "ops/router.h"
#include "ops/step.h"
#include "ops/swiglu.h"

namespace onefold {
namespace {

ops::Weight add_matrices(const Blueprint& blueprint, const std::string& module, std::string_view suffix,
                         int64_t outputs, int64_t inputs) {
  return blueprint.parameters.add(ParameterSpec{
      module + std::string(suffix), {blueprint.spec.experts.count, outputs, inputs}, ShardLayout::experts()});
}

}  // namespace

MixtureOfExperts::MixtureOfExperts(const Blueprint& blueprint, const std::string& module, int64_t index)
    : index_(index),
      sizes_(blueprint.spec.experts),
      group_(blueprint.parameters.mesh()[Axis::kExpert]),
      router_(blueprint.parameters.add(
          ParameterSpec{module + ".gate.weight", {sizes_.count, blueprint.spec.hidden}})),
      gate_and_up_(
          add_matrices(blueprint, module, kExpertsGateAndUp, 2 * sizes_.width, blueprint.spec.hidden)),
      down_(add_matrices(blueprint, module, kExpertsDown, blueprint.spec.hidden, sizes_.width)) {
  if (sizes_.shared_width > 0) {
    shared_.emplace(blueprint, module + ".shared_expert", sizes_.shared_width,
                    module + ".shared_expert_gate");
  }
}

// An engine of more ranks than an expert group holds each expert several times, and those ranks divide them.
Tensor MixtureOfExperts::decode(const Tensor& input, const Pass& pass) const {
  const ops::EngineRows& rows = *pass.step;
  const ExpertChoice choice =
      ops::choose_experts(input, router_.value, sizes_.per_token, sizes_.normalizes_weights);
  pass.state->routing.record(index_, rows.own(choice.experts));

  const int64_t held = down_.value.size(0);
  const auto [first, count] =
      block_of(held, rows.ranks().rank() / group_.size(), rows.ranks().size() / group_.size());
  const Tensor partial =
      count == 0
          ? input.new_zeros(input.sizes())
          : ops::run_experts(input, choice,
                             {gate_and_up_.value.narrow(0, first, count), down_.value.narrow(0, first, count),
                              (group_.rank() * held) + first, sizes_.count});
  if (shared_) shared_->add_term(rows.own(partial), rows.own(input), pass.adapters);
  return rows.ranks().sum(partial);
}

Tensor MixtureOfExperts::operator()(const Tensor& input, const Pass& pass) const {
  if (pass.step != nullptr) return decode(input, pass);
  const Tensor probabilities = ops::router_logits(input, router_).softmax(1);
  Routing& routing = pass.state->routing;
  Tensor weights = routing.choose(index_, probabilities, sizes_.per_token, pass.tokens).probabilities;
  if (sizes_.normalizes_weights) weights = weights / weights.sum(1, /*keepdim=*/true);
  const ops::ExpertDispatch& dispatch = routing.dispatch(index_, sizes_.count, group_);

  // The shared expert works while the rows travel. Its own collectives come before and after theirs.
  Tensor shared = shared_ ? pass.gathered(input) : Tensor();
  const Tensor rows = dispatch.to_experts(input, [&] {
    if (shared_) shared = shared_->term(shared, pass.adapters);
  });
  const Tensor activated = ops::swiglu(ops::grouped_linear(rows, gate_and_up_, dispatch.ends()));
  const Tensor routed = dispatch.combine(ops::grouped_linear(activated, down_, dispatch.ends()), weights);
  return shared_ ? routed + pass.summed(shared) : routed;
}

}  // namespace onefold
