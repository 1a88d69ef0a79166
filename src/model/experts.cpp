#include "model/experts.h"

#include "ops/expert_dispatch.h"
#include "ops/grouped_linear.h"
#include "ops/router.h"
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

Tensor MixtureOfExperts::operator()(const Tensor& input, const Pass& pass) const {
  const Tensor probabilities = ops::router_logits(input, router_).softmax(1);
  auto [experts, weights] = pass.state->routing.choose(index_, probabilities, sizes_.per_token, pass.tokens);
  if (sizes_.normalizes_weights) weights = weights / weights.sum(1, /*keepdim=*/true);

  const ops::ExpertDispatch dispatch(experts, sizes_.count, group_);
  const Tensor activated =
      ops::swiglu(ops::grouped_linear(dispatch.to_experts(input), gate_and_up_, dispatch.ends()));
  const Tensor routed = dispatch.combine(ops::grouped_linear(activated, down_, dispatch.ends()), weights);
  return shared_ ? routed + (*shared_)(input, pass) : routed;
}

}  // namespace onefold
