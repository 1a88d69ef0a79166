#pragma once

#include <cstdint>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "base/hash.h"

namespace onefold {

// Randomness with no state: a value depends only on the path that led to it, such as
// seed / "sampling" / round / prompt. Batching, layout and resuming therefore cannot change it.
class RandomKey {
 public:
  RandomKey() = default;
  explicit RandomKey(int64_t seed) : bits_(mix(static_cast<uint64_t>(seed))) {}

  RandomKey operator/(int64_t index) const {
    return RandomKey(static_cast<int64_t>(bits_ ^ mix(~static_cast<uint64_t>(index))));
  }
  RandomKey operator/(std::string_view name) const { return *this / static_cast<int64_t>(hash_of(name)); }

  uint64_t bits() const { return bits_; }
  int32_t bits32() const { return static_cast<int32_t>(bits_ >> 32U); }

 private:
  // SplitMix64.
  static uint64_t mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31U);
  }

  uint64_t bits_ = 0;
};

inline std::vector<int64_t> identity_permutation(int64_t size) {
  std::vector<int64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// std::shuffle differs between standard libraries, and a resumed run must see the same order.
inline std::vector<int64_t> random_permutation(int64_t size, RandomKey key) {
  auto order = identity_permutation(size);
  for (int64_t i = size - 1; i > 0; --i) std::swap(order[i], order[(key / i).bits() % (i + 1)]);
  return order;
}

}  // namespace onefold
