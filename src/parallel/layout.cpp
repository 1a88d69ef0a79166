#include "parallel/layout.h"

#include <algorithm>

#include "base/numbers.h"

namespace onefold {
namespace {

int64_t stride_of(const Layout& layout, Axis axis) {
  if (axis == Axis::kContext) return layout.tensor;
  if (axis == Axis::kData) return layout.token_ranks();
  return axis == Axis::kPipeline ? layout.ranks / layout.pipeline : 1;
}

int64_t size_of(const Layout& layout, Axis axis) {
  if (axis == Axis::kData) return layout.data();
  if (axis == Axis::kTensor) return layout.tensor;
  if (axis == Axis::kContext) return layout.context;
  if (axis == Axis::kPipeline) return layout.pipeline;
  return axis == Axis::kExpert ? layout.expert : layout.engine_ranks();
}

}  // namespace

Position Layout::position(Axis axis, int64_t rank) const {
  const int64_t size = size_of(*this, axis);
  return {rank / stride_of(*this, axis) % size, size};
}

std::vector<int64_t> Layout::peers(Axis axis, int64_t rank) const {
  const auto [index, size] = position(axis, rank);
  std::vector<int64_t> result(size);
  for (int64_t i = 0; i < size; ++i) result[i] = rank + ((i - index) * stride_of(*this, axis));
  return result;
}

std::vector<int64_t> Layout::stage_layers(int64_t layers) const {
  std::vector<int64_t> counts(pipeline);
  counts.front() += first_stage_layers;
  counts.back() += last_stage_layers;
  int64_t open_stages = std::ranges::count(counts, 0);
  int64_t left = layers - first_stage_layers - last_stage_layers;
  for (int64_t& count : counts) {
    if (count != 0) continue;
    count = ceil_div(left, open_stages--);
    left -= count;
  }
  return counts;
}

}  // namespace onefold
