#include "parallel/shard_layout.h"

#include "base/error.h"

namespace onefold {

bool ShardLayout::is_held_by(const Layout& layout, int64_t rank) const {
  return std::ranges::count(stages, layout.position(Axis::kPipeline, rank).index) > 0;
}

Region ShardLayout::region(const Shape& whole, const Layout& layout, int64_t rank) const {
  return is_held_by(layout, rank) ? region_in_stage(whole, layout, rank) : Region::nothing_of(whole);
}

Region ShardLayout::region_in_stage(const Shape& whole, const Layout& layout, int64_t rank) const {
  Region region = Region::whole(whole);
  const auto [index, size] = layout.position(axis, rank);
  if (!dimension || size == 1) return region;
  std::vector<Slice>& slices = region.slices[*dimension];
  slices.clear();
  int64_t section_start = 0;
  for (const int64_t section : sections.empty() ? Shape{whole[*dimension]} : sections) {
    const int64_t units = section / unit;
    // Replicas are of whole shards, so that ranks hold either the same values or different ones.
    if (units < size && (size % units != 0 || !sections.empty())) {
      fail("cannot divide {} units of a {} tensor among {} ranks", units, shape_text(whole), size);
    }
    const int64_t first = index * units / size;
    const int64_t count = std::max<int64_t>(1, ((index + 1) * units / size) - first);
    slices.push_back({section_start + (first * unit), count * unit});
    section_start += section;
  }
  return region;
}

int64_t ShardLayout::shards(const Shape& whole, const Layout& layout) const {
  return dimension ? std::min(whole[*dimension] / unit, layout.position(axis, 0).size) : 1;
}

std::vector<int64_t> ShardLayout::holders(const Shape& whole, const Layout& layout, int64_t rank) const {
  const int64_t copies = layout.position(axis, rank).size / shards(whole, layout);
  const auto shard_of = [&](int64_t other) { return layout.position(axis, other).index / copies; };
  std::vector<int64_t> ranks;
  for (int64_t other = 0; other < layout.ranks; ++other) {
    if (is_held_by(layout, other) && shard_of(other) == shard_of(rank)) ranks.push_back(other);
  }
  return ranks;
}

}  // namespace onefold
