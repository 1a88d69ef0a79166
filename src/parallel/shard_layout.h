#pragma once

#include <optional>

#include "parallel/layout.h"
#include "parallel/region.h"

namespace onefold {

// The one description of how a tensor is divided among ranks. By default every rank of a stage holds all of
// it.
struct ShardLayout {
  static ShardLayout rows(int64_t unit = 1) { return {.dimension = 0, .unit = unit}; }
  static ShardLayout columns(int64_t unit = 1) { return {.dimension = 1, .unit = unit}; }
  static ShardLayout experts() { return {.dimension = 0, .axis = Axis::kExpert}; }

  // What `rank` holds; nothing outside `stages`.
  Region region(const Shape& whole, const Layout& layout, int64_t rank) const;
  // The same, had `rank` been in one of `stages`.
  Region region_in_stage(const Shape& whole, const Layout& layout, int64_t rank) const;
  // Every rank that holds what `rank` does, ascending.
  std::vector<int64_t> holders(const Shape& whole, const Layout& layout, int64_t rank) const;
  // How many different shards there are.
  int64_t shards(const Shape& whole, const Layout& layout) const;
  bool is_held_by(const Layout& layout, int64_t rank) const;

  std::optional<int64_t> dimension;
  // Never cut, such as one head. Where there are more ranks than units, neighbouring ranks hold replicas.
  int64_t unit = 1;
  // Sizes of consecutive parts that are each divided on their own, such as q, k and v. Empty means one part.
  std::vector<int64_t> sections;
  Axis axis = Axis::kTensor;
  std::vector<int64_t> stages{0};
};

}  // namespace onefold
