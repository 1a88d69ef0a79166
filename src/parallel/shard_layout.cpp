#include "parallel/shard_layout.h"

#include <ATen/ops/cat.h>

#include "base/error.h"

namespace onefold {

std::vector<Slice> ShardLayout::slices(const Shape& whole, const Mesh& mesh) const {
  if (!dimension) return {{0, whole.front()}};
  const Group& group = mesh[axis];
  std::vector<Slice> result;
  int64_t section_start = 0;
  for (const int64_t section : sections.empty() ? Shape{whole[*dimension]} : sections) {
    const int64_t units = section / unit;
    if (units % group.size != 0 && group.size % units != 0) {
      fail("cannot divide {} units of a {} tensor among {} ranks", units, shape_text(whole), group.size);
    }
    result.push_back(
        {section_start + (group.rank * units / group.size * unit), ceil_div(units, group.size) * unit});
    section_start += section;
  }
  return result;
}

Shape ShardLayout::shard_shape(Shape whole, const Mesh& mesh) const {
  int64_t extent = 0;
  for (const Slice& slice : slices(whole, mesh)) extent += slice.length;
  whole[dimension.value_or(0)] = extent;
  return whole;
}

Tensor ShardLayout::shard_of(const Tensor& whole, const Mesh& mesh) const {
  Tensors parts;
  for (const Slice& slice : slices(whole.sizes().vec(), mesh)) {
    parts.push_back(whole.narrow(dimension.value_or(0), slice.start, slice.length));
  }
  return parts.size() == 1 ? parts.front() : at::cat(parts, dimension.value_or(0));
}

}  // namespace onefold
