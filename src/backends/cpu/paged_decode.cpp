#include <span>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "backends/cpu/unpacked_product.h"
#include "ops/attention.h"

namespace onefold::cpu {

// Attention for one query per sequence, read straight from the pages.
namespace {

// One KV head of one sequence, and the query heads that share it.
struct HeadGroup {
  const float* queries;  // [heads, query size]
  float* outputs;        // [heads, size]
  const float* keys;     // this KV head in the pool's first slot
  const float* values;
  const int32_t* blocks;
  int64_t block_tokens;
  int64_t length;
  int64_t heads;
  int64_t kv_heads;
  int64_t query_size;  // beyond the key's size, it meets a latent
  int64_t key_size;
  int64_t size;
  float scale;

  int64_t slot_of(int64_t position) const {
    return (blocks[position / block_tokens] * block_tokens) + (position % block_tokens);
  }
};

ONEFOLD_SIMD Lanes add_neighbours(Lanes a, Lanes b) {
  return Lanes{a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]} +
         Lanes{a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]};
}

// With a lane for each of kLanes keys, of which `count` exist.
ONEFOLD_SIMD Lanes dots(const float* query, const float* keys, int64_t stride, int64_t count, int64_t size) {
  std::array<Lanes, kLanes> sums{};
  for_each_span(size, [&](Span span) ONEFOLD_SIMD {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes; ++i)
      sums[i] += span.load(query) * span.load(keys + (std::min(i, count - 1) * stride));
  });
  const Lanes a = add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
  const Lanes b = add_neighbours(add_neighbours(sums[4], sums[5]), add_neighbours(sums[6], sums[7]));
  return Lanes{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]} +
         Lanes{a[4], a[5], a[6], a[7], b[4], b[5], b[6], b[7]};
}

// The processor cannot guess where the next rows are.
void prefetch_rows(const float* first, int64_t stride, int64_t size) {
  for (int64_t row = 0; row < kLanes; ++row) {
    for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(first + (row * stride) + i);
  }
}

// `scores` is scratch space.
ONEFOLD_SIMD void attend(const HeadGroup& group, float* scores) {
  const int64_t size = group.size;
  const int64_t key_stride = group.kv_heads * group.key_size;
  const int64_t value_stride = group.kv_heads * size;
  const int64_t stride = ceil_div(group.length, kLanes) * kLanes;
  for (int64_t first = 0; first < group.length; first += kLanes) {
    const float* keys = group.keys + (group.slot_of(first) * key_stride);
    const float* values = group.values + (group.slot_of(first) * value_stride);
    if (first + kLanes < group.length)
      prefetch_rows(group.keys + (group.slot_of(first + kLanes) * key_stride), key_stride, group.key_size);
    prefetch_rows(values, value_stride, size);
    for (int64_t head = 0; head < group.heads; ++head) {
      const float* query = group.queries + (head * group.query_size);
      Lanes products = dots(query, keys, key_stride, group.length - first, group.key_size);
      if (group.query_size > group.key_size)
        products += dots(query + group.key_size, values, value_stride, group.length - first, size);
      Span{(head * stride) + first}.store(scores, products * group.scale);
    }
  }
  for (float* row = scores; row < scores + (group.heads * stride); row += stride) {
    std::fill(row + group.length, row + stride, kMinusInfinity);
    const float share = 1 / exponentiate(row, stride, largest_in(row, stride));
    for_each_span(stride, [&](Span span) ONEFOLD_SIMD { span.store(row, span.load(row) * share); });
  }
  for (int64_t first = 0; first < group.length; first += group.block_tokens) {
    UnpackedProduct{{group.outputs, size},
                    {scores + first, stride},
                    {group.values + (group.slot_of(first) * value_stride), value_stride},
                    group.heads,
                    std::min(group.block_tokens, group.length - first),
                    size}
        .run(/*accumulate=*/first > 0);
  }
}

}  // namespace

Tensor paged_decode(const Tensor& query, const KvPages& pages, const PagedRows& rows) {
  const Tensor queries = query.contiguous();
  const int64_t key_size = pages.keys.size(3);
  const int64_t size = pages.values.size(3);
  const Tensor output = query.new_empty({query.size(0), query.size(1), size});
  const int64_t kv_heads = pages.keys.size(2);
  const int64_t heads = query.size(1) / kv_heads;
  const std::span lengths(indices_of(rows.lengths), query.size(0));
  at::parallel_for(0, query.size(0) * kv_heads, /*grain_size=*/1, [&](int64_t begin, int64_t end) {
    std::vector<float> scores(heads * (std::ranges::max(lengths) + kLanes));
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sequence = task / kv_heads;
      attend({.queries = values_of(queries) + (task * heads * query.size(2)),
              .outputs = values_of(output) + (task * heads * size),
              .keys = values_of(pages.keys) + (task % kv_heads * key_size),
              .values = values_of(pages.values) + (task % kv_heads * size),
              .blocks = indices_of(rows.block_tables) + (sequence * rows.block_tables.stride(0)),
              .block_tokens = pages.keys.size(1),
              .length = lengths[sequence],
              .heads = heads,
              .kv_heads = kv_heads,
              .query_size = query.size(2),
              .key_size = key_size,
              .size = size,
              .scale = static_cast<float>(ops::attention_scale(query))},
             scores.data());
    }
  });
  return output;
}

}  // namespace onefold::cpu
