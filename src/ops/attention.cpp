#include "ops/attention.h"

#include <limits>

#include <ATen/ops/cat.h>

#include "base/error.h"
#include "device/backend.h"
#include "ops/rms_norm.h"
#include "ops/rotary.h"

namespace onefold::ops {
namespace {

Tensors split_sequences(const Tensor& tokens, const Offsets& offsets) {
  Shape lengths;
  for (int64_t i = 0; i < offsets.sequences(); ++i) lengths.push_back(offsets.length(i));
  return tokens.to(at::kFloat).split_with_sizes(lengths);
}

Tensor attend_one_sequence(const Tensor& query, const Tensor& key, const Tensor& value,
                           const AttentionLayout& layout) {
  const int64_t queries = query.size(0);
  const int64_t keys = key.size(0);
  // [KV heads, heads sharing one, tokens, size]
  const auto by_head = [&](const Tensor& x) {
    return x.unflatten(1, {key.size(1), -1}).permute({1, 2, 0, 3});
  };
  const Tensor all = query.new_ones({queries, keys}, at::kBool);
  Tensor unseen = all.triu(layout.is_causal ? keys - queries + 1 : keys);
  if (layout.window > 0) unseen = unseen.logical_or(all.tril(keys - queries - layout.window));
  const Tensor scores = by_head(query).matmul(by_head(key).transpose(2, 3)) * attention_scale(query);
  const Tensor weights = scores.masked_fill(unseen, -std::numeric_limits<float>::infinity()).softmax(-1);
  return weights.matmul(by_head(value)).permute({2, 0, 1, 3}).flatten(1, 2);
}

}  // namespace

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionLayout& layout) {
  if (query.size(0) != layout.queries.host.back() || key.size(0) != layout.keys.host.back()) {
    fail("attention: the layout covers {} queries and {} keys, but the tensors hold {} and {}",
         layout.queries.host.back(), layout.keys.host.back(), query.size(0), key.size(0));
  }
  return backend().kernels().attention.or_else(attention_reference)(query, key, value, layout);
}

Tensor attention_reference(const Tensor& query, const Tensor& key, const Tensor& value,
                           const AttentionLayout& layout) {
  const Tensors queries = split_sequences(query, layout.queries);
  const Tensors keys = split_sequences(key, layout.keys);
  const Tensors values = split_sequences(value, layout.keys);
  Tensors outputs;
  for (size_t i = 0; i < queries.size(); ++i)
    outputs.push_back(attend_one_sequence(queries[i], keys[i], values[i], layout));
  return at::cat(outputs).to(query.scalar_type());
}

Tensor image_attention(const Tensor& query, const Tensor& key, const Tensor& value, const Offsets& images) {
  return backend().kernels().image_attention.or_else(attention_reference)(
      query, key, value, {.queries = images, .keys = images, .is_causal = false});
}

Tensor gathered_attention(const Tensor& query, const KvPages& pages, const PagedLayout& layout) {
  const auto gathered = [&](const Tensor& pool) {
    return pool.flatten(0, 1).index_select(0, layout.key_slots);
  };
  const Tensor keys = gathered(pages.keys);
  const Tensor values = gathered(pages.values);
  // The kernels take no values that are narrower than their keys.
  return pages.are_latent ? attention_reference(query, at::cat({keys, values}, 2), values, layout)
                          : attention(query, keys, values, layout);
}

AttentionHeads rotated_heads(const AttentionInputs& inputs) {
  const auto rotated = [&](const Tensor& heads, const NormWeight& norm) {
    return rotary(norm.weight.defined() ? rms_norm(heads, norm) : heads, {inputs.cos, inputs.sin});
  };
  // A view of the values would keep the whole product alive until the backward pass.
  return {rotated(inputs.query, inputs.query_norm), rotated(inputs.key, inputs.key_norm),
          inputs.value.contiguous()};
}

}  // namespace onefold::ops
