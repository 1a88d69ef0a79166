#pragma once

// Kernels compute in fp32, and load and store either type.

#include <cstring>
#include <type_traits>

#include "backends/cuda/device/block.h"

namespace onefold::cuda {

struct Bf16 {
  uint16_t bits;
};

template <typename To, typename From>
ONEFOLD_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

ONEFOLD_DEVICE bool is_nan(float value) { return (same_bits<uint32_t>(value) & 0x7FFFFFFFU) > 0x7F800000U; }

// Two bf16 in a word, each rounded to the nearest, and to even at a tie.
ONEFOLD_DEVICE uint32_t bf16_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto narrow = [](float value) {
    const auto bits = same_bits<uint32_t>(value);
    return is_nan(value) ? 0x7FFFU : (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  };
  return narrow(low) | (narrow(high) << 16U);
#endif
}

ONEFOLD_DEVICE float low_half(uint32_t pair) { return same_bits<float>(pair << 16U); }
ONEFOLD_DEVICE float high_half(uint32_t pair) { return same_bits<float>(pair & 0xFFFF0000U); }

// The pair of two pairs' low halves, or of their high ones.
ONEFOLD_DEVICE uint32_t low_halves(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __byte_perm(a, b, 0x5410);
#else
  return (a & 0xFFFFU) | (b << 16U);
#endif
}

ONEFOLD_DEVICE uint32_t high_halves(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __byte_perm(a, b, 0x7632);
#else
  return (a >> 16U) | (b & 0xFFFF0000U);
#endif
}

ONEFOLD_DEVICE float load(float value) { return value; }
ONEFOLD_DEVICE float load(Bf16 value) { return low_half(value.bits); }
ONEFOLD_DEVICE void store(float& place, float value) { place = value; }
ONEFOLD_DEVICE void store(Bf16& place, float value) {
  place.bits = static_cast<uint16_t>(bf16_pair(value, 0));
}

template <typename T>
ONEFOLD_DEVICE float rounded_to(float value) {
  T narrow;
  store(narrow, value);
  return load(narrow);
}

// Never fused with an addition that follows, so it has the same bits wherever it is used.
ONEFOLD_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float product = a * b;
  return product;
#endif
}

// Both are within two units of the last place. The exact ones branch, which keeps loads from going out
// together.
ONEFOLD_DEVICE float quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

ONEFOLD_DEVICE float inverse_root(float value) {
#ifdef __CUDA_ARCH__
  return rsqrtf(value);
#else
  return 1 / sqrtf(value);
#endif
}

ONEFOLD_DEVICE float sigmoid(float value) { return 1 / (1 + expf(-value)); }
ONEFOLD_DEVICE float silu(float value) { return quotient(value, 1 + expf(-value)); }

ONEFOLD_DEVICE float silu_slope(float value) {
  const float open = quotient(1, 1 + expf(-value));
  return open * (1 + (value * (1 - open)));
}

// Consecutive values that move in one access.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  ONEFOLD_DEVICE static Pack of(const Array<float, kCount>& values) {
    Pack pack;
    ONEFOLD_UNROLL
    for (int i = 0; i < kCount; ++i) store(pack.items[i], values[i]);
    return pack;
  }
  ONEFOLD_DEVICE float operator[](int i) const { return load(items[i]); }

  Array<T, kCount> items;
};

// In pairs, as the registers and the tensor cores hold them.
template <>
struct alignas(16) Pack<Bf16, 8> {
  ONEFOLD_DEVICE static Pack of(const Array<float, 8>& values) {
    Pack pack;
    ONEFOLD_UNROLL
    for (int i = 0; i < 4; ++i) pack.pairs[i] = bf16_pair(values[2 * i], values[(2 * i) + 1]);
    return pack;
  }
  ONEFOLD_DEVICE float operator[](int i) const {
    return i % 2 == 0 ? low_half(pairs[i / 2]) : high_half(pairs[i / 2]);
  }

  Array<uint32_t, 4> pairs;
};
using Bf16x8 = Pack<Bf16, 8>;

// sums [16, 8] += left [16, 32] x right [32, 8], on the tensor cores. With q = lane / 4 and r = lane % 4, a
// lane gives values 8r to 8r + 7 of the left's rows q and q + 8 and of the right's column q. It holds the
// sums at (q, 2r), (q, 2r + 1), (q + 8, 2r) and (q + 8, 2r + 1).
ONEFOLD_DEVICE void multiply_packs(const auto& block, Array<float, 4>& sums, const Bf16x8& upper,
                                   const Bf16x8& lower, const Bf16x8& right) {
  ONEFOLD_UNROLL
  for (int i = 0; i < 4; i += 2) {
    block.mma(sums, {upper.pairs[i], lower.pairs[i], upper.pairs[i + 1], lower.pairs[i + 1]}, right.pairs[i],
              right.pairs[i + 1]);
  }
}

template <int kCount, typename T>
ONEFOLD_DEVICE const Pack<T, kCount>* pack_at(const T* first) {
  return reinterpret_cast<const Pack<T, kCount>*>(first);
}

template <int kCount, typename T>
ONEFOLD_DEVICE Pack<T, kCount>* pack_at(T* first) {
  return reinterpret_cast<Pack<T, kCount>*>(first);
}

// [rows, columns], of which only the columns are dense.
template <typename T>
struct Rows {
  ONEFOLD_DEVICE T* operator[](int64_t row) const { return data + (row * stride); }

  T* data;
  int64_t stride;
};

// [rows, heads, size], of which only the last is dense.
template <typename T>
struct Heads {
  ONEFOLD_DEVICE T* operator()(int64_t row, int64_t head) const {
    return data + (row * row_stride) + (head * head_stride);
  }

  T* data;
  int64_t row_stride;
  int64_t head_stride;
};

// [blocks, block tokens, KV heads, size], of which only the last is dense.
template <typename T>
struct Pages {
  ONEFOLD_DEVICE T* operator()(int64_t page, int64_t token, int64_t head) const {
    return data + (page * page_stride) + (token * token_stride) + (head * head_stride);
  }

  T* data;
  int64_t page_stride;
  int64_t token_stride;
  int64_t head_stride;
};

}  // namespace onefold::cuda
