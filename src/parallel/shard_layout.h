#pragma once

#include <optional>

#include "base/tensor.h"
#include "parallel/mesh.h"

namespace onefold {

// A range of a whole tensor along the dimension that is split.
struct Slice {
  bool operator==(const Slice&) const = default;

  int64_t start;
  int64_t length;
};

// The one description of how a tensor is divided among ranks. By default every rank holds all of it.
struct ShardLayout {
  static ShardLayout rows(int64_t unit = 1) { return {.dimension = 0, .unit = unit}; }
  static ShardLayout columns(int64_t unit = 1) { return {.dimension = 1, .unit = unit}; }

  // What this rank holds, in the order in which it holds it.
  std::vector<Slice> slices(const Shape& whole, const Mesh& mesh) const;
  Shape shard_shape(Shape whole, const Mesh& mesh) const;
  Tensor shard_of(const Tensor& whole, const Mesh& mesh) const;

  std::optional<int64_t> dimension;
  // Never cut, such as one head. Where there are more ranks than units, neighbouring ranks hold replicas.
  int64_t unit = 1;
  // Sizes of consecutive parts that are each divided on their own, such as q, k and v. Empty means one part.
  std::vector<int64_t> sections;
  Axis axis = Axis::kTensor;
};

}  // namespace onefold
