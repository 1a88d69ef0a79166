#include "train/schedule.h"

#include <cmath>
#include <numbers>

#include "base/numbers.h"

namespace onefold {

double Schedule::lr_at(int64_t step) const {
  if (step <= warmup_steps) return peak * ratio(step - (starts_at_zero ? 1 : 0), warmup_steps);
  if (decay == Decay::kConstant) return peak;
  const double progress = ratio(step - 1 - warmup_steps, total_steps - warmup_steps);
  const double remaining =
      decay == Decay::kLinear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return minimum + ((peak - minimum) * remaining);
}

}  // namespace onefold
