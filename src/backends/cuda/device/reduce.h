#pragma once

// Each combines in a fixed order, and gives every thread the same bits.

#include "backends/cuda/device/values.h"

namespace onefold::cuda {

template <typename T>
ONEFOLD_DEVICE T from_lane(const auto& block, T value, int lane) {
  constexpr int kWords = sizeof(T) / 4;
  auto words = same_bits<Array<uint32_t, kWords>>(value);
  ONEFOLD_UNROLL
  for (int i = 0; i < kWords; ++i) words[i] = block.shuffle(words[i], lane);
  return same_bits<T>(words);
}

struct Sum {
  ONEFOLD_DEVICE auto operator()(auto a, auto b) const { return a + b; }
};

struct Max {
  ONEFOLD_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  ONEFOLD_DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return greater(a, b); }
};

// Over each run of so many lanes, a power of two.
template <typename T>
ONEFOLD_DEVICE T over_lanes(const auto& block, T value, auto combine, int lanes = kLanes) {
  ONEFOLD_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2)
    if (distance < lanes) value = combine(value, from_lane(block, value, block.lane() ^ distance));
  return value;
}

// The start of the shared memory of a kernel that combines over its block.
struct WarpResults {
  Array<uint64_t, kLanes> words;
};

// Leaves each warp's value in shared memory. The caller syncs after reading them.
template <typename T>
ONEFOLD_DEVICE const T* share_among_warps(const auto& block, T value) {
  T* results = static_cast<T*>(block.shared);
  if (block.lane() == kLanes - 1) results[block.warp()] = value;
  block.sync();
  return results;
}

template <typename T>
ONEFOLD_DEVICE T over_block(const auto& block, T value, auto combine) {
  const T* results = share_among_warps(block, over_lanes(block, value, combine));
  T result = results[0];
  for (int warp = 1; warp < block.warps(); ++warp) result = combine(result, results[warp]);
  block.sync();
  return result;
}

// Of this lane and the earlier ones.
template <typename T>
ONEFOLD_DEVICE T sum_through_lane(const auto& block, T sum) {
  ONEFOLD_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T earlier = from_lane(block, sum, greater(block.lane() - distance, 0));
    if (block.lane() >= distance) sum = sum + earlier;
  }
  return sum;
}

// Of the integers of all earlier threads.
template <typename T>
ONEFOLD_DEVICE T sum_before(const auto& block, T value) {
  T sum = sum_through_lane(block, value);
  const T* results = share_among_warps(block, sum);
  for (int warp = 0; warp < block.warp(); ++warp) sum = sum + results[warp];
  block.sync();
  return sum - value;
}

// Integers that order as the floats do, with both zeros equal and every NaN beyond an infinity.
ONEFOLD_DEVICE uint32_t order_of(float value) {
  const auto bits = value == 0 ? 0U : same_bits<uint32_t>(value);
  return (bits >> 31U) != 0 ? ~bits : bits | 0x80000000U;
}

ONEFOLD_DEVICE float with_order(uint32_t order) {
  return same_bits<float>((order >> 31U) != 0 ? order & 0x7FFFFFFFU : ~order);
}

// The greatest rank has the greatest value and, of equal ones, the first place. None is 0.
ONEFOLD_DEVICE uint64_t rank_of(float value, int place) {
  return (static_cast<uint64_t>(order_of(value)) << 32U) | ~static_cast<uint32_t>(place);
}
ONEFOLD_DEVICE float ranked_value(uint64_t rank) { return with_order(static_cast<uint32_t>(rank >> 32U)); }
ONEFOLD_DEVICE int ranked_place(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

}  // namespace onefold::cuda
