#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>

#include <ATen/Parallel.h>
#include <ATen/Version.h>

namespace onefold::cpu {

// Marks a function or lambda that may use vector instructions which not every processor of its kind has. The
// vectors are the compiler's own, so one source gives AVX2 on x86-64 and NEON on aarch64.
#ifdef __x86_64__
constexpr bool kIsX86 = true;
#define ONEFOLD_SIMD __attribute__((target("avx2,fma"), flatten))
#define ONEFOLD_WIDE_SIMD __attribute__((target("avx2,fma,avx512f,avx512vl"), flatten))
#else
constexpr bool kIsX86 = false;
#define ONEFOLD_SIMD __attribute__((flatten))
#define ONEFOLD_WIDE_SIMD ONEFOLD_SIMD
#endif

inline bool simd_supported() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return true;
#endif
}

// AVX-512, unless ATEN_CPU_CAPABILITY rules it out. Products use it; all else is bound by memory.
inline bool has_wide_simd() {
  static const bool has = at::get_cpu_capability() == "AVX512";
  return has;
}

constexpr int64_t kLanes = 8;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));
using BitLanes = uint32_t __attribute__((vector_size(kLanes * sizeof(float))));
using WideLanes = float __attribute__((vector_size(2 * kLanes * sizeof(float))));

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Up to kLanes neighbouring places of a row.
struct Span {
  ONEFOLD_SIMD Lanes load(const float* row, float beyond_the_end = 0) const {
    Lanes values = beyond_the_end - Lanes{};
    std::memcpy(&values, row + first, count * sizeof(float));
    return values;
  }
  ONEFOLD_SIMD void store(float* row, Lanes values) const {
    std::memcpy(row + first, &values, count * sizeof(float));
  }

  int64_t first = 0;
  int64_t count = kLanes;
};

// Only the last span may be short, so the others compile to whole loads and stores.
ONEFOLD_SIMD inline void for_each_span(int64_t size, const auto& use) {
  int64_t first = 0;
  for (; first + kLanes <= size; first += kLanes) use(Span{first});
  if (first < size) use(Span{first, (size - first) % kLanes});
}

// On several threads, if the rows hold enough values to repay that.
void for_each_row(int64_t rows, int64_t width, const auto& use) {
  constexpr int64_t kValuesPerTask = 4096;
  at::parallel_for(0, rows, (kValuesPerTask / (width + 1)) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) use(row);
  });
}

// For tasks of unequal size: each thread takes the next one that is left. Returns when all are done.
// `make_worker` is called on each thread, and gives the function of a task's number.
void share_tasks(int64_t tasks, const auto& make_worker) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, tasks, /*grain_size=*/1, [&](int64_t /*begin*/, int64_t /*end*/) {
    auto worker = make_worker();
    for (int64_t task = next++; task < tasks; task = next++) worker(task);
  });
}

ONEFOLD_SIMD inline float sum_of(Lanes x) {
  return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
}

ONEFOLD_SIMD inline float dot(const float* left, const float* right, int64_t size) {
  Lanes sum{};
  for_each_span(size, [&](Span span) ONEFOLD_SIMD { sum += span.load(left) * span.load(right); });
  return sum_of(sum);
}

ONEFOLD_SIMD inline float largest_in(const float* row, int64_t size) {
  Lanes most = kMinusInfinity - Lanes{};
  for_each_span(size, [&](Span span) ONEFOLD_SIMD {
    const Lanes values = span.load(row, kMinusInfinity);
    most = values > most ? values : most;
  });
  return std::max({most[0], most[1], most[2], most[3], most[4], most[5], most[6], most[7]});
}

// As 2^n e^r with |r| < 0.35, within two units in the last place. It is 0 below e^-87, and keeps a NaN.
ONEFOLD_SIMD inline Lanes exponential(Lanes x) {
  constexpr float kRounder = 0x1.8p23F;     // adding it leaves a whole number in the low bits
  constexpr float kLn2High = 355.0F / 512;  // few bits, so that its multiples are exact
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const Lanes bounded = x > 88 ? 88 : x;
  const Lanes rounded = (bounded * std::numbers::log2e_v<float>)+kRounder;
  const Lanes n = rounded - kRounder;
  const Lanes r = (bounded - (n * kLn2High)) - (n * kLn2Low);
  Lanes series = (r * (1.0F / 5040)) + (1.0F / 720);
#pragma GCC unroll 6
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series = (series * r) + term;
  const auto power = reinterpret_cast<Lanes>((reinterpret_cast<BitLanes>(rounded) + 127) << 23);
  return x < -87 ? 0 : series * power;
}

ONEFOLD_SIMD inline Lanes sigmoid(Lanes x) { return 1 / (1 + exponential(-x)); }

ONEFOLD_SIMD inline Lanes silu_slope(Lanes x) {
  const Lanes open = sigmoid(x);
  return open * (1 + (x * (1 - open)));
}

ONEFOLD_SIMD inline float inverse_rms(const float* row, int64_t width, double epsilon) {
  return 1 / std::sqrt((dot(row, row, width) / static_cast<float>(width)) + static_cast<float>(epsilon));
}

// The rotary embedding of one head. `y` may be `x`.
ONEFOLD_SIMD inline void rotate(const float* x, const float* cos, const float* sin, int64_t pairs,
                                int64_t size, float* y) {
  for_each_span(pairs, [&](Span span) ONEFOLD_SIMD {
    const Lanes first = span.load(x);
    const Lanes second = span.load(x + pairs);
    span.store(y, (first * span.load(cos)) - (second * span.load(sin)));
    span.store(y + pairs, (second * span.load(cos)) + (first * span.load(sin)));
  });
  if (y != x) std::copy(x + (2 * pairs), x + size, y + (2 * pairs));
}

// Replaces each score by e^(score - largest), and returns their sum.
ONEFOLD_SIMD inline float exponentiate(float* scores, int64_t size, float largest) {
  Lanes total{};
  for_each_span(size, [&](Span span) ONEFOLD_SIMD {
    const Lanes weights = exponential(span.load(scores, kMinusInfinity) - largest);
    span.store(scores, weights);
    total += weights;
  });
  return sum_of(total);
}

}  // namespace onefold::cpu
