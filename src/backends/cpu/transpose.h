#pragma once

#include "backends/cpu/simd.h"

namespace onefold::cpu {

// Places from kLanes on are the second vector's.
template <uint32_t... kPlaces>
ONEFOLD_SIMD Lanes shuffled(Lanes first, Lanes second) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, kPlaces...);
#else
  return __builtin_shuffle(first, second, BitLanes{kPlaces...});
#endif
}

// Of kLanes x kLanes values.
ONEFOLD_SIMD inline void transpose_square(const float* from, int64_t from_stride, float* to,
                                          int64_t to_stride) {
  std::array<Lanes, kLanes> x;
  std::array<Lanes, kLanes> y;
#pragma GCC unroll 8
  for (int64_t i = 0; i < kLanes; ++i) x[i] = Span{}.load(from + (i * from_stride));
#pragma GCC unroll 4
  for (int64_t i = 0; i < kLanes; i += 2) {
    y[i] = shuffled<0, 8, 1, 9, 4, 12, 5, 13>(x[i], x[i + 1]);
    y[i + 1] = shuffled<2, 10, 3, 11, 6, 14, 7, 15>(x[i], x[i + 1]);
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < kLanes; i += 2) {
    const int64_t first = (i / 4 * 4) + (i / 2 % 2);
    x[i] = shuffled<0, 1, 8, 9, 4, 5, 12, 13>(y[first], y[first + 2]);
    x[i + 1] = shuffled<2, 3, 10, 11, 6, 7, 14, 15>(y[first], y[first + 2]);
  }
#pragma GCC unroll 4
  for (int64_t i = 0; i < 4; ++i) {
    Span{}.store(to + (i * to_stride), shuffled<0, 1, 2, 3, 8, 9, 10, 11>(x[i], x[i + 4]));
    Span{}.store(to + ((i + 4) * to_stride), shuffled<4, 5, 6, 7, 12, 13, 14, 15>(x[i], x[i + 4]));
  }
}

}  // namespace onefold::cpu
