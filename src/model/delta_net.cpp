#include "model/delta_net.h"

#include <ATen/ops/cat.h>

#include "device/recurrent_layout.h"
#include "ops/rms_norm.h"

namespace onefold {
namespace {

// The tensor group divides the heads, so equal parts of each section are whole heads.
ShardLayout by_query_key_value(const DeltaNetSpec& sizes) {
  return {.dimension = 0, .sections = {sizes.key_width(), sizes.key_width(), sizes.value_width()}};
}

std::vector<Projection> input_projections(const ModelSpec& spec, const std::string& module) {
  const DeltaNetSpec& sizes = spec.delta_net;
  if (sizes.fused_by_key_head) {
    const auto by_key_head = [&](const char* name, int64_t outputs) {
      return Projection{module + name, outputs, spec.hidden, ShardLayout::rows(outputs / sizes.key_heads)};
    };
    return {by_key_head(".in_proj_qkvz", sizes.channels() + sizes.value_width()),
            by_key_head(".in_proj_ba", 2 * sizes.value_heads)};
  }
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

DeltaNet::DeltaNet(const Blueprint& blueprint, const std::string& module, const LayerSpec& layer)
    : layer_(layer),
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

Cost DeltaNet::cost(const ModelSpec& spec, const Sharding& sharding) {
  const DeltaNetSpec& sizes = spec.delta_net;
  const int64_t state = sizes.key_size * sizes.value_size;
  // Context ranks keep the channels that they get, and the gate keeps alive those that they sent.
  const int64_t copies_of_channels = sharding.context > 1 ? 3 : 2;
  // The delta rule's states and inverses. Its kernel keeps more kinds, in half the bytes.
  const int64_t kept_of_a_head = (state / kDeltaChunkTokens) + kDeltaChunkTokens;
  // By batched products it has about this many fp32 values, as vectors, rows of a chunk, and states.
  const int64_t unfused_of_a_head =
      (8 * (sizes.key_size + sizes.value_size)) + (12 * kDeltaChunkTokens) + (state / 32);
  return {.weights = spec.hidden * (sizes.channels() + (2 * sizes.value_width())),
          .recurrence_flops = 6 * sizes.value_heads * state,
          .exchanged_values = sizes.channels() + sizes.value_width(),
          .divided_bytes = (((copies_of_channels * sizes.channels()) + (3 * sizes.value_width())) *
                            sharding.element_size) +
                           (sizes.value_heads * kept_of_a_head * kFp32Bytes),
          .unfused_bytes = sizes.value_heads * unfused_of_a_head * kFp32Bytes,
          .state_bytes = ((sizes.value_width() * (sizes.key_size + 1) * kFp32Bytes) +
                          ((sizes.conv_width - 1) * sizes.channels() * sharding.element_size)) /
                         sharding.tensor};
}

Tensors DeltaNet::project(const Tensor& tokens, const AdapterUse& adapters) const {
  Tensors projected = inputs_(tokens, adapters).split_with_sizes(inputs_.widths(), 1);
  if (!sizes_.fused_by_key_head) return projected;
  // Each key head has its query, key, values and gates in turn; and then its betas and time steps.
  const int64_t sharing = sizes_.value_heads / sizes_.key_heads;
  const int64_t values = sharing * sizes_.value_size;
  const Shape widths{sizes_.key_size, sizes_.key_size, values, values};
  const Tensors parts =
      projected[0].unflatten(1, {-1, 2 * (sizes_.key_size + values)}).split_with_sizes(widths, 2);
  const Tensors gates = projected[1].unflatten(1, {-1, 2, sharing}).unbind(2);
  const auto dense = [](const Tensor& part) { return part.flatten(1).contiguous(); };
  return {at::cat({parts[0].flatten(1), parts[1].flatten(1), parts[2].flatten(1)}, 1), dense(parts[3]),
          dense(gates[0]), dense(gates[1])};
}

Tensor DeltaNet::operator()(const Tensor& input, const Pass& pass) const {
  const Tensors projected = project(pass.gathered(input), pass.adapters);
  const Tensor& gate = projected[1];
  const Tensor mixed = pass.state->recur(layer_, {.channels = projected[0],
                                                  .taps = ops::tracked(conv_),
                                                  .gates = {.beta_logit = projected[2],
                                                            .time_step = projected[3],
                                                            .time_step_bias = ops::tracked(time_step_bias_),
                                                            .log_decay_rate = ops::tracked(log_decay_rate_)},
                                                  .key_size = sizes_.key_size,
                                                  .value_size = sizes_.value_size});
  const Tensor gated = ops::gated_rms_norm(mixed, gate.view_as(mixed), norm_, epsilon_);
  return pass.summed(output_(gated.flatten(1), pass.adapters));
}

}  // namespace onefold
