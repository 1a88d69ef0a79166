#include "model/layers.h"

#include "base/text.h"
#include "ops/rms_norm.h"
#include "ops/swiglu.h"

namespace onefold {
namespace {

std::string in_layer(int64_t layer, std::string_view name) {
  return formatted("model.layers.{}.{}", layer, name);
}

Projection to_heads(const ModelSpec& spec, const std::string& module, int64_t heads) {
  return {module, heads * spec.head_size, spec.hidden, ShardLayout::rows(spec.head_size), spec.qkv_bias};
}

Projection from_heads(const ModelSpec& spec, const std::string& module) {
  return {module, spec.hidden, spec.heads * spec.head_size, ShardLayout::columns(spec.head_size),
          spec.output_bias};
}

Projection widening(const ModelSpec& spec, const std::string& module) {
  return {module, spec.feed_forward, spec.hidden, ShardLayout::rows(), spec.feed_forward_bias};
}

Projection narrowing(const ModelSpec& spec, const std::string& module) {
  return {module, spec.hidden, spec.feed_forward, ShardLayout::columns(), spec.feed_forward_bias};
}

}  // namespace

// A rank applies a norm to only some of the tokens or some of the heads.
RmsNorm::RmsNorm(const Blueprint& blueprint, const std::string& module, int64_t width)
    : weight_(blueprint.parameters.add(ParameterSpec{.name = module + ".weight",
                                                     .shape = {width},
                                                     .initializer = Initializer::kOnes,
                                                     .gradient_sums_over = {Axis::kData, Axis::kTensor}})),
      epsilon_(blueprint.spec.norm_epsilon) {}

Tensor RmsNorm::operator()(const Tensor& input) const { return ops::rms_norm(input, weight_, epsilon_); }

SelfAttention::SelfAttention(const Blueprint& blueprint, const std::string& module, int64_t layer)
    : layer_(layer),
      head_size_(blueprint.spec.head_size),
      query_key_value_(blueprint.parameters,
                       {to_heads(blueprint.spec, module + ".q_proj", blueprint.spec.heads),
                        to_heads(blueprint.spec, module + ".k_proj", blueprint.spec.kv_heads),
                        to_heads(blueprint.spec, module + ".v_proj", blueprint.spec.kv_heads)},
                       blueprint.lora),
      output_(blueprint.parameters, {from_heads(blueprint.spec, module + ".o_proj")}, blueprint.lora) {
  if (blueprint.spec.query_key_norm) {
    query_norm_.emplace(blueprint, module + ".q_norm", head_size_);
    key_norm_.emplace(blueprint, module + ".k_norm", head_size_);
  }
}

Tensor SelfAttention::operator()(const Tensor& input, const Pass& pass) const {
  Tensors parts = query_key_value_(input, pass.adapters).split_with_sizes(query_key_value_.widths(), 1);
  for (Tensor& part : parts) part = part.unflatten(1, {-1, head_size_});  // [tokens, heads, size]
  const Tensor query = ops::rotary(query_norm_ ? (*query_norm_)(parts[0]) : parts[0], pass.angles);
  const Tensor key = ops::rotary(key_norm_ ? (*key_norm_)(parts[1]) : parts[1], pass.angles);
  // A view of the values would keep the whole product alive until the backward pass.
  const Tensor value = parts[2].contiguous();
  return output_(pass.state->attend(layer_, query, key, value).flatten(1), pass.adapters);
}

FeedForward::FeedForward(const Blueprint& blueprint, const std::string& module)
    : gate_and_up_(
          blueprint.parameters,
          {widening(blueprint.spec, module + ".gate_proj"), widening(blueprint.spec, module + ".up_proj")},
          blueprint.lora),
      down_(blueprint.parameters, {narrowing(blueprint.spec, module + ".down_proj")}, blueprint.lora) {}

Tensor FeedForward::operator()(const Tensor& input, const Pass& pass) const {
  return down_(ops::swiglu(gate_and_up_(input, pass.adapters)), pass.adapters);
}

Block::Block(const Blueprint& blueprint, int64_t layer)
    : attention_norm_(blueprint, in_layer(layer, "input_layernorm"), blueprint.spec.hidden),
      attention_(blueprint, in_layer(layer, "self_attn"), layer),
      feed_forward_norm_(blueprint, in_layer(layer, "post_attention_layernorm"), blueprint.spec.hidden),
      feed_forward_(blueprint, in_layer(layer, "mlp")) {}

Tensor Block::operator()(const Tensor& input, const Pass& pass) const {
  const Tensor attended = input + attention_(attention_norm_(input), pass);
  return attended + feed_forward_(feed_forward_norm_(attended), pass);
}

}  // namespace onefold
