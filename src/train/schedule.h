#pragma once

#include <cstdint>

namespace onefold {

enum class Decay : uint8_t { kConstant, kLinear, kCosine };

struct Schedule {
  // Steps count from 1. Warm-up ends at `peak`, and decay reaches `minimum` at the last step.
  double lr_at(int64_t step) const;

  double peak = 0;
  double minimum = 0;
  Decay decay = Decay::kConstant;
  double warmup_fraction = 0;
  int64_t total_steps = 0;
};

}  // namespace onefold
