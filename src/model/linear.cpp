#include "model/linear.h"

#include "base/random.h"
#include "ops/keyed_noise.h"

namespace onefold {
namespace {

// The layout of a tensor that has only the projection's outputs (0) or inputs (1) in common with its weight.
ShardLayout along(const Projection& projection, int64_t dimension) {
  return projection.layout.dimension == dimension ? projection.layout : ShardLayout{};
}

ops::LowRankUpdate add_adapter(Parameters& parameters, const Projection& projection, const LoraSpec& lora) {
  const ParameterSpec a{projection.module + ".lora_A.weight",
                        {lora.rank, projection.inputs},
                        along(projection, 1),
                        Initializer::kUniformByInputs,
                        ParameterKind::kAdapter};
  const ParameterSpec b{projection.module + ".lora_B.weight",
                        {projection.outputs, lora.rank},
                        along(projection, 0),
                        Initializer::kZeros,
                        ParameterKind::kAdapter};
  return {.a = parameters.add(a),
          .b = parameters.add(b),
          .scale = lora.scale(),
          .dropout = lora.dropout,
          .first_input = parameters.shard_of(a).slices[1].front().start};
}

}  // namespace

Linear::Linear(Parameters& parameters, const std::vector<Projection>& projections,
               const std::optional<LoraSpec>& lora) {
  std::vector<ParameterSpec> weights;
  std::vector<ParameterSpec> biases;
  int64_t first_output = 0;
  for (const Projection& projection : projections) {
    weights.push_back({.name = projection.module + ".weight",
                       .shape = {projection.outputs, projection.inputs},
                       .layout = projection.layout,
                       .is_adaptable = true});
    if (projection.has_bias) {
      biases.push_back(
          {projection.module + ".bias", {projection.outputs}, along(projection, 0), Initializer::kZeros});
    }
    if (lora && lora->modules.contains(projection.module)) {
      adapters_.push_back(
          {add_adapter(parameters, projection, *lora), (RandomKey() / projection.module).bits32()});
      adapters_.back().update.first_output = first_output;
    }
    widths_.push_back(parameters.shard_of(weights.back()).shape()[0]);
    first_output += widths_.back();
  }
  weight_ = parameters.add(weights);
  if (!biases.empty()) bias_ = parameters.add(biases);
  // Only one term of a sum may carry the bias.
  if (projections.front().layout.dimension == 1 && !parameters.mesh()[Axis::kTensor].is_first()) bias_ = {};
}

std::vector<ops::LowRankUpdate> Linear::updates(const AdapterUse& use) const {
  std::vector<ops::LowRankUpdate> all;
  if (!use.enabled) return all;
  for (const Adapter& adapter : adapters_) {
    all.push_back(adapter.update);
    if (use.dropout_keys.defined())
      all.back().dropout_keys = ops::derived_keys(use.dropout_keys, adapter.dropout_stream);
  }
  return all;
}

Tensor Linear::operator()(const Tensor& input, const AdapterUse& use) const {
  return ops::linear(input, weight_, bias_, updates(use));
}

}  // namespace onefold
