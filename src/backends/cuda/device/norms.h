#pragma once

#include "backends/cuda/device/reduce.h"

namespace onefold::cuda {

ONEFOLD_DEVICE float inverse_rms(float squares, int count, float epsilon) {
  return inverse_root(quotient(squares, static_cast<float>(count)) + epsilon);
}

// An RMSNorm that rounds where ops::rms_norm does.
template <typename T>
struct Norm {
  ONEFOLD_DEVICE float weighted(float normalized, float factor) const {
    return rounded_to<T>(zero_centered != 0 ? normalized * (1 + factor) : rounded_to<T>(normalized) * factor);
  }

  const T* weight;
  float epsilon;
  int zero_centered;
};

// A lane loads so many values of a head before it uses any.
constexpr int kHeadBatch = 4;

template <typename T>
ONEFOLD_DEVICE float squares_by_warp(const auto& block, const T* head, int size) {
  float squares = 0;
  for (int first = block.lane(); first < size; first += kHeadBatch * kLanes) {
    ONEFOLD_UNROLL
    for (int j = 0; j < kHeadBatch; ++j) {
      const int i = first + (j * kLanes);
      const float value = load(head[lesser(i, size - 1)]);
      squares += i < size ? value * value : 0;
    }
  }
  return over_lanes(block, squares, Sum{});
}

template <typename T>
ONEFOLD_DEVICE void fill_by_warp(const BlockPlace& block, T* head, int size, auto value_at) {
  for (int first = block.lane(); first < size; first += kHeadBatch * kLanes) {
    Array<float, kHeadBatch> values;
    ONEFOLD_UNROLL
    for (int j = 0; j < kHeadBatch; ++j) values[j] = value_at(lesser(first + (j * kLanes), size - 1));
    ONEFOLD_UNROLL
    for (int j = 0; j < kHeadBatch; ++j)
      if (first + (j * kLanes) < size) store(head[first + (j * kLanes)], values[j]);
  }
}

// One block per row.
template <typename T, int kPack = 1>
struct AddNorm {
  static constexpr int kThreads = 256;
  using Shared = WarpResults;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    T* sum = sums + (block.index * hidden);
    float squares = 0;
    for (int i = block.thread * kPack; i < hidden; i += kThreads * kPack) {
      const auto left = block.read(pack_at<kPack>(residual[block.index] + i));
      const auto right = block.read(pack_at<kPack>(branch[block.index] + i));
      Array<float, kPack> values;
      ONEFOLD_UNROLL
      for (int j = 0; j < kPack; ++j) {
        values[j] = rounded_to<T>(left[j] + right[j]);
        squares += values[j] * values[j];
      }
      block.write(pack_at<kPack>(sum + i), Pack<T, kPack>::of(values));
    }
    const float scale = inverse_rms(over_block(block, squares, Sum{}), hidden, norm.epsilon);
    for (int i = block.thread * kPack; i < hidden; i += kThreads * kPack) {
      const auto own = block.read(pack_at<kPack>(sum + i));
      const auto factors = block.read(pack_at<kPack>(norm.weight + i));
      Array<float, kPack> values;
      ONEFOLD_UNROLL
      for (int j = 0; j < kPack; ++j) values[j] = norm.weighted(own[j] * scale, factors[j]);
      block.write(pack_at<kPack>(normed + (block.index * hidden) + i), Pack<T, kPack>::of(values));
    }
  }

  Rows<const T> residual;
  Rows<const T> branch;
  Norm<T> norm;
  T* sums;
  T* normed;
  int rows;
  int hidden;
};

// A warp for each row and head.
template <typename T>
struct GatedNorm {
  static constexpr int kThreads = 128;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int item = block.grid_warp();
    if (item >= rows * heads) return;
    const T* x = input(item / heads, item % heads);
    const T* z = gate(item / heads, item % heads);
    const float scale = inverse_rms(squares_by_warp(block, x, size), size, epsilon);
    fill_by_warp(block, output + (int64_t{item} * size), size,
                 [&](int i) { return load(x[i]) * scale * weight[i] * silu(load(z[i])); });
  }

  Heads<const T> input;
  Heads<const T> gate;
  const float* weight;
  T* output;
  float epsilon;
  int rows;
  int heads;
  int size;
};

// A warp for each strip of heads, of at most kMostSize values each.
template <typename T>
struct GatedNormGradients {
  static constexpr int kThreads = 128;
  static constexpr int kStrip = 32;
  static constexpr int kMostSize = kHeadBatch * kLanes;
  using Own = Array<float, kHeadBatch>;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int first = block.grid_warp() * kStrip;
    if (first >= rows * heads) return;
    const auto own_of = [&](const auto* head) {
      Own own{};
      for_own(block, [&](int j, int i) { own[j] = load(head[i]); });
      return own;
    };
    const Own factors = own_of(weight);
    Own of_factors{};
    for (int item = first; item < lesser(first + kStrip, rows * heads); ++item) {
      const int64_t start = int64_t{item} * size;
      const Own x = own_of(input(item / heads, item % heads));
      const Own z = own_of(gate(item / heads, item % heads));
      const Own gradient = own_of(of_output + start);
      Own passed{};
      float squares = 0;
      float along = 0;
      for_own(block, [&](int j, int /*i*/) {
        passed[j] = gradient[j] * silu(z[j]);
        squares += x[j] * x[j];
        along += passed[j] * factors[j] * x[j];
      });
      const float scale = inverse_rms(over_lanes(block, squares, Sum{}), size, epsilon);
      along = quotient(over_lanes(block, along, Sum{}) * scale * scale, static_cast<float>(size));
      for_own(block, [&](int j, int i) {
        of_factors[j] += passed[j] * x[j] * scale;
        store(of_input[start + i], ((passed[j] * factors[j]) - (x[j] * along)) * scale);
        store(of_gate[start + i], gradient[j] * x[j] * scale * factors[j] * silu_slope(z[j]));
      });
    }
    for_own(block, [&](int j, int i) { of_weight[(int64_t{block.grid_warp()} * size) + i] = of_factors[j]; });
  }

  // use(number among the lane's values, place in the head)
  ONEFOLD_DEVICE void for_own(const BlockPlace& block, auto use) const {
    ONEFOLD_UNROLL
    for (int j = 0; j < kHeadBatch; ++j)
      if (block.lane() + (j * kLanes) < size) use(j, block.lane() + (j * kLanes));
  }

  Heads<const T> input;
  Heads<const T> gate;
  const float* weight;
  const T* of_output;
  T* of_input;
  T* of_gate;
  float* of_weight;  // [strips, size]
  float epsilon;
  int rows;
  int heads;
  int size;
};

}  // namespace onefold::cuda
