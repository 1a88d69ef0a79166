#pragma once

#include <cmath>

#include "device/attention_layout.h"
#include "device/step_inputs.h"

namespace onefold::ops {

// Causal grouped-query attention. query [queries, heads, size]; key, value [keys, KV heads, size]
// -> [queries, heads, size].
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionLayout& layout);
Tensor attention_reference(const Tensor& query, const Tensor& key, const Tensor& value,
                           const AttentionLayout& layout);

// Each patch attends to all of its image's.
Tensor image_attention(const Tensor& query, const Tensor& key, const Tensor& value, const Offsets& images);

// Causal attention over keys that it gathers from their pages. Not differentiable.
Tensor gathered_attention(const Tensor& query, const KvPages& pages, const PagedLayout& layout);

struct AttentionHeads {
  Tensor query;
  Tensor key;
  Tensor value;
};
// With their norms and their rotary embedding.
AttentionHeads rotated_heads(const AttentionInputs& inputs);

inline double attention_scale(const Tensor& query) {
  return 1 / std::sqrt(static_cast<double>(query.size(2)));
}

}  // namespace onefold::ops
