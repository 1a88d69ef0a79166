#pragma once

#include <cstdint>

// Marks a function that may use vector instructions which not every processor of its kind has.
#ifdef __x86_64__
#define ONEFOLD_SIMD __attribute__((target("avx2,fma")))
#else
#define ONEFOLD_SIMD
#endif

namespace onefold::cpu {

inline bool simd_supported() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return true;
#endif
}

constexpr int64_t kLanes = 8;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

}  // namespace onefold::cpu
