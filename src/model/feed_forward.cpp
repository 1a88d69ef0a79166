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

Tensor FeedForward::operator()(const Tensor& input, const Pass& pass) const {
  const Tensor all = ops::gather_tokens(input, pass.tokens);
  Tensor partial = down_(ops::swiglu(gate_and_up_(all, pass.adapters)), pass.adapters);
  if (output_gate_) partial = partial * (*output_gate_)(all, pass.adapters).sigmoid();
  return ops::sum_and_scatter_tokens(partial, pass.tokens);
}

}  // namespace onefold
