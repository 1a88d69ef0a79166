#pragma once

#include <functional>

#include "base/tensor.h"

namespace onefold {

// A range along one dimension.
struct Slice {
  auto operator<=>(const Slice&) const = default;
  int64_t end() const { return start + length; }

  int64_t start;
  int64_t length;
};

// Block `index` of `total` items that are cut into `parts` blocks of one size. The last ones may be short, or
// empty.
Slice block_of(int64_t total, int64_t index, int64_t parts);

// A part of a whole tensor: for each dimension, the slices that are held, one after another.
struct Region {
  static Region whole(const Shape& shape);
  static Region nothing_of(const Shape& shape) { return {std::vector<std::vector<Slice>>(shape.size())}; }

  auto operator<=>(const Region&) const = default;
  // Of the tensor that holds the region.
  Shape shape() const;
  int64_t size() const;
  // `part` counts within the region.
  Region narrowed(int64_t dimension, Slice part) const;

  std::vector<std::vector<Slice>> slices;
};

// A box that two regions share, and where it starts in the tensor that holds each.
struct Overlap {
  Shape shape;
  Shape in_first;
  Shape in_second;
};

std::vector<Overlap> overlaps(const Region& first, const Region& second);

// A view.
Tensor box_of(Tensor tensor, const Shape& start, const Shape& shape);
Tensor region_of(const Tensor& whole, const Region& region);

// Cuts `rows` rows of `row_size` values each into ranges that fit a buffer of bounded size.
void for_each_row_range(int64_t rows, int64_t row_size, const std::function<void(Slice)>& use);

}  // namespace onefold
