#include "model/experts.h"

#include "ops/expert_dispatch.h"
#include "ops/router.h"
#include "ops/step.h"
#include "ops/swiglu.h"

namespace onefold {

ExpertMatrices::ExpertMatrices(const Blueprint& blueprint, const std::string& name, int64_t outputs,
                               int64_t inputs)
    : weight_(blueprint.parameters.add(ParameterSpec{.name = name,
                                                     .shape = {blueprint.spec.experts.count, outputs, inputs},
                                                     .layout = ShardLayout::experts(),
                                                     .is_adaptable = true})) {
  const std::optional<LoraSpec>& lora = blueprint.lora;
  if (!lora || !lora->modules.contains(name)) return;
  const auto add_factor = [&](const char* suffix, int64_t rows, int64_t columns, Initializer initializer) {
    return blueprint.parameters.add(ParameterSpec{name + suffix,
                                                  {blueprint.spec.experts.count, rows, columns},
                                                  ShardLayout::experts(),
                                                  initializer,
                                                  ParameterKind::kAdapter});
  };
  update_ = {add_factor(".lora_A.weight", lora->rank, inputs, Initializer::kUniformByInputs),
             add_factor(".lora_B.weight", outputs, lora->rank, Initializer::kZeros), lora->scale()};
}

ExpertUpdate ExpertMatrices::update(Slice experts) const {
  if (!update_.a.value.defined()) return {};
  const auto own = [&](const ops::Weight& factor) {
    return factor.value.narrow(0, experts.start, experts.length);
  };
  return {own(update_.a), own(update_.b), update_.scale};
}

MixtureOfExperts::MixtureOfExperts(const Blueprint& blueprint, const std::string& module, int64_t index)
    : index_(index),
      sizes_(blueprint.spec.experts),
      group_(blueprint.parameters.mesh()[Axis::kExpert]),
      router_(blueprint.parameters.add(ParameterSpec{.name = module + ".gate.weight",
                                                     .shape = {sizes_.count, blueprint.spec.hidden},
                                                     .keeps_fp32 = sizes_.sigmoid.has_value()})),
      gate_and_up_(blueprint, module + std::string(kExpertsGateAndUp), 2 * sizes_.width,
                   blueprint.spec.hidden),
      down_(blueprint, module + std::string(kExpertsDown), blueprint.spec.hidden, sizes_.width) {
  if (sizes_.sigmoid) {
    router_bias_ = blueprint.parameters.add(ParameterSpec{module + ".gate.e_score_correction_bias",
                                                          {sizes_.count},
                                                          {},
                                                          Initializer::kZeros,
                                                          ParameterKind::kBuffer,
                                                          /*keeps_fp32=*/true});
  }
  if (sizes_.gates_shared) {
    shared_.emplace(blueprint, module + ".shared_expert", sizes_.shared_width,
                    module + ".shared_expert_gate");
  } else if (sizes_.shared_width > 0) {
    shared_.emplace(blueprint, module + ".shared_experts", sizes_.shared_width);
  }
}

Cost MixtureOfExperts::cost(const ModelSpec& spec, const Sharding& sharding) {
  const ExpertsSpec& sizes = spec.experts;
  return FeedForward::cost(spec, (sizes.per_token * sizes.width) + sizes.shared_width, sharding) +
         Cost{.weights = sizes.count * spec.hidden,
              .divided_bytes = ((2 * sizes.per_token * sharding.element_size) + kFp32Bytes) * spec.hidden};
}

Tensor MixtureOfExperts::route(const Tensor& input, const Pass& pass) const {
  const Tensor logits = ops::router_logits(input, router_);
  const Tensor scores = sizes_.sigmoid ? logits.sigmoid() : logits.softmax(1);
  Tensor chosen = pass.state->routing.choose(index_, scores, pass.tokens, [&] {
    return sizes_.sigmoid ? ops::best_of(scores, router_bias_.value, sizes_.per_token, *sizes_.sigmoid)
                          : ops::best_of(scores, sizes_.per_token);
  });
  if (sizes_.sigmoid) return ops::sigmoid_weights(chosen, sizes_.normalizes_weights, *sizes_.sigmoid);
  return sizes_.normalizes_weights ? chosen / chosen.sum(1, /*keepdim=*/true) : chosen;
}

// An engine of more ranks than an expert group holds each expert several times, and those ranks divide them.
Tensor MixtureOfExperts::decode(const Tensor& input, const Pass& pass) const {
  const ops::EngineRows& rows = *pass.step;
  const ExpertChoice choice =
      sizes_.sigmoid ? ops::choose_by_sigmoid(ops::router_logits(input, router_), router_bias_.value,
                                              sizes_.per_token, sizes_.normalizes_weights, *sizes_.sigmoid)
                     : ops::choose_experts(input, router_.value, sizes_.per_token, sizes_.normalizes_weights);
  pass.state->routing.record(index_, rows.own(choice.experts));

  const int64_t held = down_.count();
  const Slice own = block_of(held, rows.ranks().rank() / group_.size(), rows.ranks().size() / group_.size());
  const Tensor partial = own.length == 0 ? input.new_zeros(input.sizes())
                                         : ops::run_experts(input, choice,
                                                            {gate_and_up_.weights(own), down_.weights(own),
                                                             (group_.rank() * held) + own.start, sizes_.count,
                                                             gate_and_up_.update(own), down_.update(own)});
  if (shared_) shared_->add_term(rows.own(partial), rows.own(input), pass.adapters);
  return rows.ranks().sum(partial);
}

Tensor MixtureOfExperts::operator()(const Tensor& input, const Pass& pass) const {
  if (pass.step != nullptr) return decode(input, pass);
  const Tensor weights = route(input, pass);
  const ops::ExpertDispatch& dispatch = pass.state->routing.dispatch(index_, sizes_.count, group_);

  // The shared expert works while the rows travel. Its own collectives come before and after theirs.
  Tensor shared = shared_ ? pass.gathered(input) : Tensor();
  const Tensor rows = dispatch.to_experts(input, [&] {
    if (shared_) shared = shared_->term(shared, pass.adapters);
  });
  const Tensor activated = ops::swiglu(gate_and_up_(rows, dispatch.ends(), pass.adapters));
  const Tensor routed = dispatch.combine(down_(activated, dispatch.ends(), pass.adapters), weights);
  return shared_ ? routed + pass.summed(shared) : routed;
}

}  // namespace onefold
