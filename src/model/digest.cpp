#include "model/digest.h"

#include "base/progress.h"
#include "base/random.h"
#include "ops/bit_sums.h"

namespace onefold {
namespace {

// Odd, so that no product of them wipes out a difference.
Tensor weights_along(const Region& region, int64_t dimension, at::Device device) {
  std::vector<int64_t> weights;
  for (const Slice& slice : region.slices[dimension]) {
    for (int64_t index = slice.start; index < slice.end(); ++index) {
      weights.push_back(static_cast<int64_t>((RandomKey(dimension) / index).bits() | 1U));
    }
  }
  return to_tensor(weights, device);
}

}  // namespace

// The arithmetic wraps around, which makes it exact in any order.
uint64_t digest_of(const Tensor& values, const Region& region) {
  if (region.size() == 0) return 0;
  const Tensor bits = values.view(values.element_size() == 2 ? at::kShort : at::kInt);
  const Tensor by_row = bits.new_empty({bits.size(0)}, at::kLong);
  Tensors weights(bits.dim());
  for (int64_t dimension = 0; dimension < bits.dim(); ++dimension)
    weights[dimension] = weights_along(region, dimension, bits.device());
  for_each_row_range(bits.size(0), bits.numel() / bits.size(0), [&](Slice rows) {
    Tensor sums = bits.narrow(0, rows.start, rows.length);
    if (bits.dim() > 1) sums = ops::bit_sums(sums, weights.back());
    for (int64_t dimension = bits.dim() - 2; dimension > 0; --dimension)
      sums = sums.mul_(weights[dimension]).sum(dimension);
    by_row.narrow(0, rows.start, rows.length).copy_(sums);
    mark_progress();
  });
  return static_cast<uint64_t>(by_row.mul_(weights[0]).sum().item<int64_t>());
}

}  // namespace onefold
