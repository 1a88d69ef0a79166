#include "rollout/kv_cache.h"

#include "device/backend.h"
#include "ops/attention.h"

namespace onefold {

KvCache::KvCache(const ModelSpec& spec, int64_t blocks, int64_t block_tokens)
    : storage_(at::empty({spec.layers, 2, blocks, block_tokens, spec.kv_heads, spec.head_size},
                         backend().options())) {}

void KvCache::copy_blocks(const std::vector<StepPlan::BlockCopy>& copies) const {
  for (const auto& [from, to] : copies) storage_.select(2, to).copy_(storage_.select(2, from));
}

PagedState::PagedState(const KvCache& cache, const Batch& batch, const std::vector<const BlockTable*>& tables)
    : cache_(cache), layout_{batch.attention_layout()} {
  const int64_t block_tokens = cache.block_tokens();
  const int64_t table_width = ceil_div(layout_.keys.longest, block_tokens);
  std::vector<BlockId> padded_tables;
  std::vector<int64_t> key_slots;
  std::vector<int64_t> new_slots;
  key_slots.reserve(layout_.keys.host.back());
  for (int64_t i = 0; i < std::ssize(tables); ++i) {
    const BlockTable& table = *tables[i];
    for (int64_t position = 0; position < layout_.keys.length(i); ++position) {
      key_slots.push_back((table[position / block_tokens] * block_tokens) + (position % block_tokens));
    }
    new_slots.insert(new_slots.end(), key_slots.end() - layout_.queries.length(i), key_slots.end());
    padded_tables.insert(padded_tables.end(), table.begin(), table.end());
    padded_tables.resize((i + 1) * table_width);
  }
  const at::Device device = backend().device();
  layout_.block_tables = to_tensor(padded_tables, device).view({-1, table_width});
  layout_.key_slots = to_tensor(key_slots, device);
  new_slots_ = to_tensor(new_slots, device);
}

Tensor PagedState::attend(int64_t layer, const Tensor& query, const Tensor& key, const Tensor& value) {
  const Tensor keys = cache_.keys(layer);
  const Tensor values = cache_.values(layer);
  keys.flatten(0, 1).index_copy_(0, new_slots_, key);
  values.flatten(0, 1).index_copy_(0, new_slots_, value);
  return ops::paged_attention(query, keys, values, layout_);
}

}  // namespace onefold
