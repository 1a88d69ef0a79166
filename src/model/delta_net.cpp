#include "model/delta_net.h"

#include "ops/rms_norm.h"

namespace onefold {
namespace {

// The tensor group divides the heads, so equal parts of each section are whole heads.
ShardLayout by_query_key_value(const DeltaNetSpec& sizes) {
  return {.dimension = 0, .sections = {sizes.key_width(), sizes.key_width(), sizes.value_width()}};
}

std::vector<Projection> input_projections(const ModelSpec& spec, const std::string& module) {
  const DeltaNetSpec& sizes = spec.delta_net;
  return {{module + ".in_proj_qkv", sizes.channels(), spec.hidden, by_query_key_value(sizes)},
          {module + ".in_proj_z", sizes.value_width(), spec.hidden, ShardLayout::rows(sizes.value_size)},
          {module + ".in_proj_b", sizes.value_heads, spec.hidden, ShardLayout::rows()},
          {module + ".in_proj_a", sizes.value_heads, spec.hidden, ShardLayout::rows()}};
}

// Published bf16 checkpoints hold such vectors in fp32.
ops::Weight add_vector(const Blueprint& blueprint, ParameterSpec vector) {
  vector.keeps_fp32 = true;
  return blueprint.parameters.add(vector);
}

}  // namespace

DeltaNet::DeltaNet(const Blueprint& blueprint, const std::string& module, int64_t index)
    : index_(index),
      sizes_(blueprint.spec.delta_net),
      epsilon_(blueprint.spec.norm_epsilon),
      inputs_(blueprint.linear(input_projections(blueprint.spec, module))),
      conv_(blueprint.parameters.add(ParameterSpec{
          module + ".conv1d.weight", {sizes_.channels(), 1, sizes_.conv_width}, by_query_key_value(sizes_)})),
      log_decay_rate_(add_vector(
          blueprint,
          {module + ".A_log", {sizes_.value_heads}, ShardLayout::rows(), Initializer::kLogOfDecayRate})),
      time_step_bias_(add_vector(
          blueprint, {module + ".dt_bias", {sizes_.value_heads}, ShardLayout::rows(), Initializer::kOnes})),
      norm_(add_vector(blueprint, {module + ".norm.weight", {sizes_.value_size}, {}, Initializer::kOnes})),
      output_(blueprint.linear({{module + ".out_proj", blueprint.spec.hidden, sizes_.value_width(),
                                 ShardLayout::columns(sizes_.value_size)}})) {}

Tensor DeltaNet::operator()(const Tensor& input, const Pass& pass) const {
  const Tensors projected =
      inputs_(pass.gathered(input), pass.adapters).split_with_sizes(inputs_.widths(), 1);
  const Tensor& gate = projected[1];
  const int64_t own_key_width = (projected[0].size(1) - gate.size(1)) / 2;
  const Tensors convolved = pass.state->convolve(index_, projected[0], ops::tracked(conv_))
                                .split_with_sizes({own_key_width, own_key_width, gate.size(1)}, 1);
  const Tensor mixed = pass.state->recur(index_, {.query = convolved[0].unflatten(1, {-1, sizes_.key_size}),
                                                  .key = convolved[1].unflatten(1, {-1, sizes_.key_size}),
                                                  .value = convolved[2].unflatten(1, {-1, sizes_.value_size}),
                                                  .beta_logit = projected[2],
                                                  .time_step = projected[3],
                                                  .time_step_bias = ops::tracked(time_step_bias_),
                                                  .log_decay_rate = ops::tracked(log_decay_rate_)});
  const Tensor gated = ops::gated_rms_norm(mixed, gate.view_as(mixed), norm_, epsilon_);
  return pass.summed(output_(gated.flatten(1), pass.adapters));
}

}  // namespace onefold
