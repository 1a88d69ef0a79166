#pragma once

#include "backends/cuda/device/norms.h"

namespace onefold::cuda {

// A warp for each row and each of its query, key and value heads.
template <typename T>
struct StoreKeys {
  static constexpr int kThreads = 128;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int row = block.grid_warp() / (heads + (2 * kv_heads));
    const int head = block.grid_warp() % (heads + (2 * kv_heads));
    if (row >= rows) return;
    if (head < heads) {
      turn(block, row, query(row, head), query_norm, turned_query + (((int64_t{row} * heads) + head) * size));
      return;
    }
    const int page = slots[row] / page_tokens;
    const int token = slots[row] % page_tokens;
    const int kv_head = (head - heads) / 2;
    if ((head - heads) % 2 == 0) {
      turn(block, row, key(row, kv_head), key_norm, keys(page, token, kv_head));
    } else {
      const T* x = value(row, kv_head);
      fill_by_warp(block, values(page, token, kv_head), size, [&](int i) { return load(x[i]); });
    }
  }

  ONEFOLD_DEVICE void turn(const auto& block, int row, const T* x, const Norm<T>& norm, T* output) const {
    const auto fill = [&](auto normed) {
      fill_by_warp(block, output, size, [&](int i) {
        // Selects rather than branches, so that all the loads go out together.
        const int pair = lesser(i < pairs ? i : i - pairs, pairs - 1);
        const float own = normed(i);
        const float partner = normed(i < pairs ? i + pairs : pair);
        const float turned =
            (own * load(cos[row][pair])) + ((i < pairs ? -partner : partner) * load(sin[row][pair]));
        return i < 2 * pairs ? turned : own;
      });
    };
    if (norm.weight == nullptr) {
      fill([&](int i) { return load(x[i]); });
    } else {
      const float scale = inverse_rms(squares_by_warp(block, x, size), size, norm.epsilon);
      fill([&](int i) { return norm.weighted(load(x[i]) * scale, load(norm.weight[i])); });
    }
  }

  Heads<const T> query;
  Heads<const T> key;
  Heads<const T> value;
  Norm<T> query_norm;
  Norm<T> key_norm;
  Rows<const T> cos;
  Rows<const T> sin;
  const int32_t* slots;
  T* turned_query;
  Pages<T> keys;
  Pages<T> values;
  int rows;
  int heads;
  int kv_heads;
  int size;
  int pairs;  // at least one
  int page_tokens;
};

}  // namespace onefold::cuda
