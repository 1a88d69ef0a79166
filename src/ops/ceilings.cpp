#include "ops/ceilings.h"

#include <limits>

#include <ATen/ops/ones.h>

#include "base/stopwatch.h"
#include "device/backend.h"
#include "ops/product.h"

namespace onefold::ops {
namespace {

double fastest_of(const std::function<void()>& work) {
  double fastest = std::numeric_limits<double>::infinity();
  for (int trial = 0; trial < 4; ++trial) {
    const Stopwatch watch;
    work();
    backend().synchronize();
    fastest = std::min(fastest, watch.seconds());
  }
  return fastest;
}

}  // namespace

double measure_bandwidth() {
  // Larger than any cache.
  const Tensor from = at::ones({int64_t{1} << 26U}, backend().options().dtype(at::kFloat));
  const Tensor to = from.clone();
  return ratio(2 * byte_count(from), fastest_of([&] { to.copy_(from); }));
}

// Doubles the size until a product takes long enough to show the device's full rate, and gives the best rate
// seen.
double measure_product_rate(double seconds) {
  constexpr int64_t kLargestSide = 8192;
  double best = 0;
  for (int64_t side = 128;; side *= 2) {
    const Tensor matrix = at::ones({side, side}, backend().options());
    const double fastest = fastest_of([&] { multiply(matrix, matrix); });
    best = std::max(best, ratio(2 * side * side * side, fastest));
    if (fastest >= seconds || side == kLargestSide) return best;
  }
}

}  // namespace onefold::ops
