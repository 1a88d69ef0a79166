#include "model/self_attention.h"

namespace onefold {
namespace {

// A head's gate follows its query, and the two are one unit, so that no shard parts them.
std::vector<Projection> query_key_value_projections(const std::string& module, int64_t hidden,
                                                    const AttentionSpec& spec) {
  const auto to_heads = [&](const char* name, int64_t heads, int64_t width) {
    return Projection{module + name, heads * width, hidden, ShardLayout::rows(width), spec.qkv_bias};
  };
  return {to_heads(".q_proj", spec.heads, (spec.gated ? 2 : 1) * spec.head_size),
          to_heads(".k_proj", spec.kv_heads, spec.head_size),
          to_heads(".v_proj", spec.kv_heads, spec.head_size)};
}

Projection from_heads(const std::string& module, int64_t hidden, const AttentionSpec& spec) {
  return {module + ".o_proj", hidden, spec.heads * spec.head_size, ShardLayout::columns(spec.head_size),
          spec.output_bias};
}

}  // namespace

SelfAttention::SelfAttention(const Blueprint& blueprint, const std::string& module, const LayerSpec& layer)
    : layer_(layer),
      query_key_value_(
          blueprint.linear(query_key_value_projections(module, blueprint.spec.hidden, layer.attention))),
      output_(blueprint.linear({from_heads(module, blueprint.spec.hidden, layer.attention)})) {
  if (layer.attention.query_key_norm) {
    query_norm_.emplace(blueprint, module + ".q_norm", layer.attention.head_size);
    key_norm_.emplace(blueprint, module + ".k_norm", layer.attention.head_size);
  }
}

Cost SelfAttention::cost(const ModelSpec& spec, const AttentionSpec& attention, const Sharding& sharding) {
  const int64_t queries = attention.heads * attention.head_size;
  const int64_t own_kv_heads = sharding.own_kv_heads(attention.kv_heads);
  // With the copies that tensor ranks hold, and then with those that context ranks get.
  const int64_t keys = own_kv_heads * sharding.tensor * attention.head_size;
  const int64_t sent_keys = keys / own_kv_heads * std::lcm(own_kv_heads, sharding.context);
  const int64_t copies_of_queries = (attention.gated ? 5 : 2) + (sharding.context > 1 ? 1 : 0);
  const int64_t of_norms =
      attention.query_key_norm ? (queries + keys) * RmsNorm::kept_bytes(spec, sharding) : 0;
  return {
      .weights = spec.hidden *
                 (((attention.gated ? 3 : 2) * queries) + (2 * attention.kv_heads * attention.head_size)),
      .flops_per_key = 4 * queries,
      .exchanged_values = 2 * (queries + sent_keys),
      .divided_bytes = (((copies_of_queries * queries) + (2 * sent_keys)) * sharding.element_size) + of_norms,
      .cached_bytes = 2 * own_kv_heads * attention.head_size * sharding.element_size};
}

Tensor SelfAttention::operator()(const Tensor& input, const Pass& pass) const {
  Tensors parts =
      query_key_value_(pass.gathered(input), pass.adapters).split_with_sizes(query_key_value_.widths(), 1);
  for (Tensor& part : parts)
    part = part.unflatten(1, {-1, layer_.attention.head_size});  // [tokens, heads, size]
  Tensor gate;
  if (layer_.attention.gated) {
    const Tensors query_and_gate = parts[0].unflatten(1, {-1, 2}).unbind(2);
    parts[0] = query_and_gate[0];
    gate = query_and_gate[1].sigmoid();
  }
  const Tensor attended =
      pass.state->attend(layer_, {.query = parts[0],
                                  .key = parts[1],
                                  .value = parts[2],
                                  .query_norm = query_norm_ ? query_norm_->weight() : NormWeight(),
                                  .key_norm = key_norm_ ? key_norm_->weight() : NormWeight(),
                                  .cos = pass.angles.cos,
                                  .sin = pass.angles.sin});
  return pass.summed(output_((gate.defined() ? attended * gate : attended).flatten(1), pass.adapters));
}

}  // namespace onefold
