#include "model/feed_forward.h"

#include "ops/swiglu.h"

namespace onefold {
namespace {

Projection widening(const ModelSpec& spec, const std::string& module, int64_t width) {
  return {module, width, spec.hidden, ShardLayout::rows(), spec.feed_forward_bias};
}

Projection narrowing(const ModelSpec& spec, const std::string& module, int64_t width) {
  return {module, spec.hidden, width, ShardLayout::columns(), spec.feed_forward_bias};
}

}  // namespace

FeedForward::FeedForward(const Blueprint& blueprint, const std::string& module, int64_t width,
                         const std::string& gate_module)
    : gate_and_up_(blueprint.linear({widening(blueprint.spec, module + ".gate_proj", width),
                                     widening(blueprint.spec, module + ".up_proj", width)})),
      down_(blueprint.linear({narrowing(blueprint.spec, module + ".down_proj", width)})) {
  if (!gate_module.empty()) output_gate_ = blueprint.linear({{gate_module, 1, blueprint.spec.hidden}});
}

Tensor FeedForward::ungated(const Tensor& tokens, const AdapterUse& adapters) const {
  return down_(ops::swiglu(gate_and_up_(tokens, adapters)), adapters);
}

Tensor FeedForward::operator()(const Tensor& input, const Pass& pass) const {
  return pass.summed(term(pass.gathered(input), pass.adapters));
}

Tensor FeedForward::term(const Tensor& tokens, const AdapterUse& adapters) const {
  const Tensor partial = ungated(tokens, adapters);
  return output_gate_ ? partial * (*output_gate_)(tokens, adapters).sigmoid() : partial;
}

void FeedForward::add_term(const Tensor& sum, const Tensor& tokens, const AdapterUse& adapters) const {
  const Tensor partial = ungated(tokens, adapters);
  output_gate_ ? sum.addcmul_(partial, (*output_gate_)(tokens, adapters).sigmoid()) : sum.add_(partial);
}

}  // namespace onefold
