#pragma once

// Attention of one query per row, straight from the pages. Scores are in units of log 2.
//
// A row's keys are cut into stretches, which are dealt to its splits in turn. Each split is attended to by
// itself, and MergeSplits joins them. So a long row spreads over many blocks, the scratch space is bounded,
// and a row's bits depend on nothing but the row.

#include "backends/cuda/device/reduce.h"

namespace onefold::cuda {

constexpr int kStretchTokens = 512;
constexpr int kMostSplits = 16;

// The token that lies `step` further on in the same split. The step divides a stretch.
ONEFOLD_DEVICE int next_in_split(int token, int step) {
  const int next = token + step;
  return next % kStretchTokens < step ? next + ((kMostSplits - 1) * kStretchTokens) : next;
}

struct Splits {
  ONEFOLD_DEVICE static int used_by(int length) {
    return lesser(parts_of(length, kStretchTokens), kMostSplits);
  }
  ONEFOLD_DEVICE int64_t place(int64_t row, int head, int split) const {
    return (((row * heads) + head) * per_head) + split;
  }

  const int32_t* lengths;
  float* outputs;     // [rows, heads, per_head, size]
  float* logsumexps;  // [rows, heads, per_head]
  int rows;
  int heads;
  int per_head;  // enough for the longest row that the tables can hold
  int size;
};

template <typename T>
struct PagedAttention {
  Splits splits;
  Heads<const T> query;
  Pages<const T> keys;
  Pages<const T> values;
  Rows<const int32_t> tables;
  int kv_heads;
  int sharing;  // query heads to a KV head
  int page_tokens;
  int key_size;
  int latent_size;  // 0, or the values' size: then the rest of a query meets them too
  float scale;
};

// For any type and size. A warp for each row, split and head, so neighbours find their keys in the cache.
template <typename T>
struct AttendPlainly : PagedAttention<T> {
  static constexpr int kThreads = 128;
  struct Token {
    const T* value;
    float weight;
  };
  using Shared = Array<Array<Token, kLanes>, kThreads / kLanes>;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const Splits& splits = this->splits;
    const int head = block.grid_warp() % splits.heads;
    const int split = block.grid_warp() / splits.heads % splits.per_head;
    const int row = block.grid_warp() / splits.heads / splits.per_head;
    if (row >= splits.rows || split >= Splits::used_by(splits.lengths[row])) return;
    const int length = splits.lengths[row];
    const int start = split * kStretchTokens;
    auto& tokens = shared_as<Shared>(block)[block.warp()];
    float* output = splits.outputs + (splits.place(row, head, split) * splits.size);

    float largest = -INFINITY;
    float total = 0;
    for (int first = start; first < length; first = next_in_split(first, kLanes)) {
      const int count = lesser(kLanes, length - first);
      const Token own = scored(row, head, first + lesser(block.lane(), count - 1));
      const float raised = fmaxf(largest, over_lanes(block, own.weight, Max{}));
      const float fade = exp2f(largest - raised);
      tokens[block.lane()] = {own.value, exp2f(own.weight - raised)};
      block.sync_warp();
      largest = raised;
      total *= fade;
      for (int token = 0; token < count; ++token) total += tokens[token].weight;
      for (int i = block.lane(); i < splits.size; i += kLanes) {
        float sum = first == start ? 0 : output[i] * fade;
        for (int token = 0; token < count; ++token)
          sum += tokens[token].weight * load(tokens[token].value[i]);
        output[i] = sum;
      }
      block.sync_warp();
    }
    for (int i = block.lane(); i < splits.size; i += kLanes) output[i] /= total;
    if (block.lane() == 0) splits.logsumexps[splits.place(row, head, split)] = largest + log2f(total);
  }

  // With its score for a weight.
  ONEFOLD_DEVICE Token scored(int row, int head, int token) const {
    const int page = this->tables[row][token / this->page_tokens];
    const T* query = this->query(row, head);
    const T* key = this->keys(page, token % this->page_tokens, head / this->sharing);
    const T* value = this->values(page, token % this->page_tokens, head / this->sharing);
    float dot = 0;
    for (int i = 0; i < this->key_size; ++i) dot += load(query[i]) * load(key[i]);
    for (int i = 0; i < this->latent_size; ++i) dot += load(query[this->key_size + i]) * load(value[i]);
    return {value, rounded_product(dot, this->scale)};
  }
};

// A thread for each value of the result.
template <typename T>
struct MergeSplits {
  static constexpr int kThreads = 256;

  ONEFOLD_DEVICE void operator()(const BlockPlace& block) const {
    const int item = (static_cast<int>(block.index) * kThreads) + block.thread;
    const int head = item / splits.size;  // counted through the rows
    if (head >= splits.rows * splits.heads) return;
    const int used = Splits::used_by(splits.lengths[head / splits.heads]);
    const int64_t first = splits.place(0, head, 0);
    float largest = -INFINITY;
    for (int split = 0; split < used; ++split) largest = fmaxf(largest, splits.logsumexps[first + split]);
    float total = 0;
    float sum = 0;
    for (int split = 0; split < used; ++split) {
      const float weight = exp2f(splits.logsumexps[first + split] - largest);
      total += weight;
      sum += weight * splits.outputs[((first + split) * splits.size) + (item % splits.size)];
    }
    store(output[item], sum / total);
  }

  Splits splits;
  T* output;
};

}  // namespace onefold::cuda
