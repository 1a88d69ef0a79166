// Attention for one query a sequence, read straight from the pages.

#include <algorithm>
#include <cmath>

#include <ATen/Parallel.h>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"
#include "ops/attention.h"

namespace onefold::cpu {
namespace {

// One KV head of one sequence, and the query heads that share it.
struct HeadGroup {
  const float* queries;  // [heads, size]
  float* outputs;        // [heads, size], zero
  const float* keys;     // this KV head in the pool's first slot
  const float* values;
  const int64_t* slots;  // [length]
  int64_t length;
  int64_t heads;
  int64_t size;
  int64_t slot_stride;
  float scale;
};

ONEFOLD_SIMD inline float dot(const float* left, const float* right, int64_t size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < size; ++i) sum += left[i] * right[i];
  return sum;
}

void softmax_in_place(float* scores, int64_t length) {
  const float largest = *std::max_element(scores, scores + length);
  float total = 0;
  for (int64_t i = 0; i < length; ++i) {
    scores[i] = std::exp(scores[i] - largest);
    total += scores[i];
  }
  for (int64_t i = 0; i < length; ++i) scores[i] /= total;
}

// scores [heads, length] is scratch space.
ONEFOLD_SIMD void attend(const HeadGroup& group, float* scores) {
  const int64_t size = group.size;
  for (int64_t t = 0; t < group.length; ++t) {
    const float* key = group.keys + (group.slots[t] * group.slot_stride);
    for (int64_t h = 0; h < group.heads; ++h) {
      scores[(h * group.length) + t] = dot(group.queries + (h * size), key, size) * group.scale;
    }
  }
  for (int64_t h = 0; h < group.heads; ++h) softmax_in_place(scores + (h * group.length), group.length);
  for (int64_t t = 0; t < group.length; ++t) {
    const float* value = group.values + (group.slots[t] * group.slot_stride);
    for (int64_t h = 0; h < group.heads; ++h) {
      const float weight = scores[(h * group.length) + t];
      float* output = group.outputs + (h * size);
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) output[i] += weight * value[i];
    }
  }
}

}  // namespace

Tensor paged_decode(const Tensor& query, const Tensor& keys, const Tensor& values,
                    const PagedLayout& layout) {
  const Tensor queries = query.contiguous();
  const Tensor output = query.new_zeros(query.sizes());
  const int64_t kv_heads = keys.size(2);
  const int64_t heads = query.size(1) / kv_heads;
  const int64_t size = query.size(2);
  at::parallel_for(0, query.size(0) * kv_heads, /*grain_size=*/1, [&](int64_t begin, int64_t end) {
    std::vector<float> scores(heads * layout.keys.longest);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sequence = task / kv_heads;
      const int64_t head_offset = (task % kv_heads) * size;
      attend({.queries = queries.const_data_ptr<float>() + (task * heads * size),
              .outputs = output.data_ptr<float>() + (task * heads * size),
              .keys = keys.const_data_ptr<float>() + head_offset,
              .values = values.const_data_ptr<float>() + head_offset,
              .slots = layout.key_slots.const_data_ptr<int64_t>() + layout.keys.begin(sequence),
              .length = layout.keys.length(sequence),
              .heads = heads,
              .size = size,
              .slot_stride = kv_heads * size,
              .scale = static_cast<float>(ops::attention_scale(query))},
             scores.data());
    }
  });
  return output;
}

}  // namespace onefold::cpu
