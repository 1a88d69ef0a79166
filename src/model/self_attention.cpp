#include "model/self_attention.h"

namespace onefold {
namespace {

Projection to_heads(const ModelSpec& spec, const std::string& module, int64_t heads, int64_t width) {
  return {module, heads * width, spec.hidden, ShardLayout::rows(width), spec.qkv_bias};
}

Projection from_heads(const ModelSpec& spec, const std::string& module) {
  return {module, spec.hidden, spec.heads * spec.head_size, ShardLayout::columns(spec.head_size),
          spec.output_bias};
}

// A head's gate follows its query, and the two are one unit, so that no shard parts them.
std::vector<Projection> query_key_value_projections(const ModelSpec& spec, const std::string& module) {
  return {to_heads(spec, module + ".q_proj", spec.heads, (spec.gated_attention ? 2 : 1) * spec.head_size),
          to_heads(spec, module + ".k_proj", spec.kv_heads, spec.head_size),
          to_heads(spec, module + ".v_proj", spec.kv_heads, spec.head_size)};
}

}  // namespace

SelfAttention::SelfAttention(const Blueprint& blueprint, const std::string& module, int64_t index)
    : index_(index),
      head_size_(blueprint.spec.head_size),
      gated_(blueprint.spec.gated_attention),
      query_key_value_(blueprint.linear(query_key_value_projections(blueprint.spec, module))),
      output_(blueprint.linear({from_heads(blueprint.spec, module + ".o_proj")})) {
  if (blueprint.spec.query_key_norm) {
    query_norm_.emplace(blueprint, module + ".q_norm", head_size_);
    key_norm_.emplace(blueprint, module + ".k_norm", head_size_);
  }
}

Tensor SelfAttention::operator()(const Tensor& input, const Pass& pass) const {
  Tensors parts =
      query_key_value_(pass.gathered(input), pass.adapters).split_with_sizes(query_key_value_.widths(), 1);
  for (Tensor& part : parts) part = part.unflatten(1, {-1, head_size_});  // [tokens, heads, size]
  Tensor gate;
  if (gated_) {
    const Tensors query_and_gate = parts[0].unflatten(1, {-1, 2}).unbind(2);
    parts[0] = query_and_gate[0];
    gate = query_and_gate[1].sigmoid();
  }
  const Tensor attended =
      pass.state->attend(index_, {.query = parts[0],
                                  .key = parts[1],
                                  .value = parts[2],
                                  .query_norm = query_norm_ ? query_norm_->weight() : NormWeight(),
                                  .key_norm = key_norm_ ? key_norm_->weight() : NormWeight(),
                                  .cos = pass.angles.cos,
                                  .sin = pass.angles.sin});
  return pass.summed(output_((gated_ ? attended * gate : attended).flatten(1), pass.adapters));
}

}  // namespace onefold
