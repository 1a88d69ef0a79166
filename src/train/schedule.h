#pragma once

#include <cstdint>

namespace onefold {

enum class Decay : uint8_t { kConstant, kLinear, kCosine };

struct Schedule {
  // Steps count from 1. Warm-up ends at `peak`. Decay starts there, and would reach `minimum` after the last
  // step.
  double lr_at(int64_t step) const;

  double peak = 0;
  double minimum = 0;
  Decay decay = Decay::kConstant;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  bool starts_at_zero = false;  // so that warm-up ends one step short of the peak
};

}  // namespace onefold
