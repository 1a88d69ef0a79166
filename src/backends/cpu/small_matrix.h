#pragma once

#include <memory>

#include "backends/cpu/kernels.h"
#include "backends/cpu/transpose.h"
#include "backends/cpu/unpacked_product.h"

namespace onefold::cpu {

// Dense, in fp32, and small enough for the cache of the one thread that uses it.
class SmallMatrix {
 public:
  using Column = std::vector<float>;

  // Its values are not set.
  SmallMatrix(int64_t rows, int64_t columns)
      : rows_(rows),
        columns_(columns),
        // NOLINTNEXTLINE(modernize-avoid-c-arrays): a vector would set them
        lines_(std::make_unique_for_overwrite<Line[]>(ceil_div(rows * columns, 2 * kLanes))) {}
  SmallMatrix(int64_t rows, int64_t columns, const float* first, int64_t stride)
      : SmallMatrix(rows, columns) {
    for (int64_t row = 0; row < rows; ++row) std::copy_n(first + (row * stride), columns, (*this)[row]);
  }

  static SmallMatrix zeros(int64_t rows, int64_t columns) {
    SmallMatrix result(rows, columns);
    std::fill_n(result[0], rows * columns, 0);
    return result;
  }

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  float* operator[](int64_t row) const { return reinterpret_cast<float*>(lines_.get()) + (row * columns_); }

  SmallMatrix copy() const { return {rows_, columns_, (*this)[0], columns_}; }
  void copy_to(float* first, int64_t stride) const {
    for (int64_t row = 0; row < rows_; ++row) std::copy_n((*this)[row], columns_, first + (row * stride));
  }

  ONEFOLD_SIMD SmallMatrix transposed() const {
    SmallMatrix result(columns_, rows_);
    const int64_t whole_rows = rows_ - (rows_ % kLanes);
    const int64_t whole_columns = columns_ - (columns_ % kLanes);
    for (int64_t i = 0; i < whole_rows; i += kLanes) {
      for (int64_t j = 0; j < whole_columns; j += kLanes)
        transpose_square((*this)[i] + j, columns_, result[j] + i, rows_);
    }
    for (int64_t i = 0; i < rows_; ++i) {
      for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns_; ++j) result[j][i] = (*this)[i][j];
    }
    return result;
  }

  SmallMatrix times(const SmallMatrix& right) const {
    SmallMatrix result(rows_, right.columns_);
    result.product_of(*this, right, UnpackedProduct::Left::kPlain).assign();
    return result;
  }
  void add_product(const SmallMatrix& left, const SmallMatrix& right) const {
    product_of(left, right, UnpackedProduct::Left::kPlain).add();
  }
  // Of `left` transposed.
  void add_transposed_product(const SmallMatrix& left, const SmallMatrix& right) const {
    product_of(left, right, UnpackedProduct::Left::kTransposed).add();
  }

  // Each row times its factor: as a new matrix, and added to this one.
  ONEFOLD_SIMD SmallMatrix scaled(const Column& factors) const {
    SmallMatrix result(rows_, columns_);
    for (int64_t row = 0; row < rows_; ++row) {
      for_each_span(columns_, [to = result[row], from = (*this)[row], factor = factors[row]](Span span)
                                  ONEFOLD_SIMD { span.store(to, span.load(from) * factor); });
    }
    return result;
  }
  ONEFOLD_SIMD void add_scaled(const SmallMatrix& other, const Column& factors) const {
    for (int64_t row = 0; row < rows_; ++row) {
      for_each_span(columns_,
                    [to = (*this)[row], from = other[row], factor = factors[row]](Span span)
                        ONEFOLD_SIMD { span.store(to, span.load(to) + (span.load(from) * factor)); });
    }
  }

  // Value by value.
  ONEFOLD_SIMD SmallMatrix weighted(const SmallMatrix& weights) const {
    SmallMatrix result(rows_, columns_);
    for_each_span(rows_ * columns_,
                  [to = result[0], from = (*this)[0], factors = weights[0]](Span span)
                      ONEFOLD_SIMD { span.store(to, span.load(from) * span.load(factors)); });
    return result;
  }

  ONEFOLD_SIMD Column row_products(const SmallMatrix& other) const {
    Column products(rows_);
    for (int64_t row = 0; row < rows_; ++row) products[row] = dot((*this)[row], other[row], columns_);
    return products;
  }

 private:
  struct alignas(WideLanes) Line {
    std::array<float, 2 * kLanes> values;
  };

  UnpackedProduct product_of(const SmallMatrix& left, const SmallMatrix& right,
                             UnpackedProduct::Left left_is) const {
    return {{(*this)[0], columns_},
            {left[0], left.columns_},
            {right[0], columns_},
            rows_,
            right.rows_,
            columns_,
            left_is};
  }

  int64_t rows_;
  int64_t columns_;
  std::unique_ptr<Line[]> lines_;  // NOLINT(modernize-avoid-c-arrays)
};

}  // namespace onefold::cpu
