#include "parallel/region.h"

#include <c10/util/accumulate.h>

namespace onefold {
namespace {

constexpr int64_t kBufferValues = int64_t{1} << 22U;

struct SharedRange {
  int64_t length;
  int64_t in_first;
  int64_t in_second;
};

std::vector<SharedRange> shared_ranges(const std::vector<Slice>& first, const std::vector<Slice>& second) {
  std::vector<SharedRange> ranges;
  int64_t first_offset = 0;
  for (const Slice& a : first) {
    int64_t second_offset = 0;
    for (const Slice& b : second) {
      const int64_t start = std::max(a.start, b.start);
      const int64_t length = std::min(a.end(), b.end()) - start;
      if (length > 0)
        ranges.push_back({length, first_offset + start - a.start, second_offset + start - b.start});
      second_offset += b.length;
    }
    first_offset += a.length;
  }
  return ranges;
}

}  // namespace

Slice block_of(int64_t total, int64_t index, int64_t parts) {
  const int64_t size = ceil_div(total, parts);
  const int64_t start = std::min(total, index * size);
  return {start, std::min(size, total - start)};
}

Region Region::whole(const Shape& shape) {
  Region region;
  for (const int64_t extent : shape) region.slices.push_back({{0, extent}});
  return region;
}

Shape Region::shape() const {
  Shape extents(slices.size());
  for (size_t dimension = 0; dimension < slices.size(); ++dimension) {
    for (const Slice& slice : slices[dimension]) extents[dimension] += slice.length;
  }
  return extents;
}

int64_t Region::size() const { return c10::multiply_integers(shape()); }

Region Region::narrowed(int64_t dimension, Slice part) const {
  Region result = *this;
  result.slices[dimension].clear();
  int64_t offset = 0;
  for (const Slice& slice : slices[dimension]) {
    const int64_t start = std::max(part.start, offset);
    const int64_t end = std::min(part.end(), offset + slice.length);
    if (end > start) result.slices[dimension].push_back({slice.start + start - offset, end - start});
    offset += slice.length;
  }
  return result;
}

std::vector<Overlap> overlaps(const Region& first, const Region& second) {
  std::vector<Overlap> boxes(1);
  for (size_t dimension = 0; dimension < first.slices.size() && !boxes.empty(); ++dimension) {
    std::vector<Overlap> extended;
    for (const SharedRange& range : shared_ranges(first.slices[dimension], second.slices[dimension])) {
      for (const Overlap& box : boxes) {
        Overlap& longer = extended.emplace_back(box);
        longer.shape.push_back(range.length);
        longer.in_first.push_back(range.in_first);
        longer.in_second.push_back(range.in_second);
      }
    }
    boxes = std::move(extended);
  }
  return boxes;
}

Tensor box_of(Tensor tensor, const Shape& start, const Shape& shape) {
  for (int64_t i = 0; i < std::ssize(shape); ++i) tensor = tensor.narrow(i, start[i], shape[i]);
  return tensor;
}

Tensor region_of(const Tensor& whole, const Region& region) {
  Tensor result = whole.new_empty(region.shape());
  for (const auto& [shape, in_region, in_whole] : overlaps(region, Region::whole(whole.sizes().vec()))) {
    box_of(result, in_region, shape).copy_(box_of(whole, in_whole, shape));
  }
  return result;
}

void for_each_row_range(int64_t rows, int64_t row_size, const std::function<void(Slice)>& use) {
  const int64_t step = std::max<int64_t>(1, kBufferValues / std::max<int64_t>(1, row_size));
  for (int64_t start = 0; start < rows; start += step) use({start, std::min(step, rows - start)});
}

}  // namespace onefold
