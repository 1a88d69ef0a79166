#include "backends/cpu/unpacked_product.h"

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"

namespace onefold::cpu {

namespace {

using Left = UnpackedProduct::Left;

// Of kRows x kVectors sums, which stay in registers. `lanes` is the width of each vector.
template <typename Vector, int64_t kRows, int64_t kVectors>
[[gnu::always_inline]] inline void multiply_in_registers(const UnpackedProduct& op, int64_t row,
                                                         int64_t column, bool accumulate,
                                                         int64_t lanes = sizeof(Vector) / sizeof(float)) {
  const int64_t row_step = op.left_is == Left::kPlain ? op.left.stride : 1;
  const int64_t depth_step = op.left_is == Left::kPlain ? 1 : op.left.stride;
  const float* left = op.left.data + (row * row_step);
  const float* right = op.right.data + column;
  const auto [result, stride] = op.result;
  const auto place = [&](int64_t i) {
    return result + ((row + (i / kVectors)) * stride) + column + (i % kVectors * lanes);
  };
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kVectors; ++i) __builtin_prefetch(place(i));

  std::array<Vector, kRows * kVectors> sums{};
  for (int64_t k = op.depth; k > 0; --k, left += depth_step, right += op.right.stride) {
#pragma GCC unroll 24
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      Vector columns{};
      std::memcpy(&columns, right + (i % kVectors * lanes), lanes * sizeof(float));
      sums[i] += left[i / kVectors * row_step] * columns;
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < kRows * kVectors; ++i) {
    Vector total{};
    if (accumulate) std::memcpy(&total, place(i), lanes * sizeof(float));
    total += sums[i];
    std::memcpy(place(i), &total, lanes * sizeof(float));
  }
}

// From `column` on. Twelve sums leave AVX2 four registers for the operands.
template <int64_t kRows>
ONEFOLD_SIMD void multiply_rows(const UnpackedProduct& op, int64_t row, int64_t column, bool accumulate) {
  for (; column + (2 * kLanes) <= op.columns; column += 2 * kLanes)
    multiply_in_registers<Lanes, kRows, 2>(op, row, column, accumulate);
  for_each_span(op.columns - column, [&](Span span) ONEFOLD_SIMD {
    multiply_in_registers<Lanes, kRows, 1>(op, row, column + span.first, accumulate, span.count);
  });
}

// AVX-512 has room for 24.
template <int64_t kRows>
ONEFOLD_WIDE_SIMD void multiply_wide_rows(const UnpackedProduct& op, int64_t row, bool accumulate) {
  constexpr int64_t kWide = 2 * kLanes;
  int64_t column = 0;
  for (; column + (4 * kWide) <= op.columns; column += 4 * kWide)
    multiply_in_registers<WideLanes, kRows, 4>(op, row, column, accumulate);
  const int64_t vectors = (op.columns - column) / kWide;
  if (vectors == 3) multiply_in_registers<WideLanes, kRows, 3>(op, row, column, accumulate);
  if (vectors == 2) multiply_in_registers<WideLanes, kRows, 2>(op, row, column, accumulate);
  if (vectors == 1) multiply_in_registers<WideLanes, kRows, 1>(op, row, column, accumulate);
}

template <int64_t kRows>
void multiply_all_columns(const UnpackedProduct& op, int64_t row, bool accumulate) {
  const int64_t wide_columns = has_wide_simd() ? op.columns - (op.columns % (2 * kLanes)) : 0;
  if (wide_columns > 0) multiply_wide_rows<kRows>(op, row, accumulate);
  if (wide_columns < op.columns) multiply_rows<kRows>(op, row, wide_columns, accumulate);
}

}  // namespace

int64_t UnpackedProduct::tile_columns() { return (has_wide_simd() ? 8 : 2) * kLanes; }

void UnpackedProduct::run(bool accumulate) const {
  for (int64_t row = 0; row < rows;) {
    const int64_t left_over = rows - row;
    const int64_t count =
        left_over >= kTileRows && left_over != 8 ? kTileRows : std::min<int64_t>(4, left_over);
    constexpr std::array kByCount{multiply_all_columns<1>, multiply_all_columns<2>, multiply_all_columns<3>,
                                  multiply_all_columns<4>, multiply_all_columns<kTileRows>};
    kByCount[std::min<int64_t>(count - 1, 4)](*this, row, accumulate);
    row += count;
  }
}

void narrow_product(const Tensor& result, const Tensor& left, const Tensor& right, bool accumulate) {
  const bool transposed = left.stride(1) != 1 && left.stride(0) == 1;
  const Tensor lines = transposed || left.stride(1) == 1 ? left : left.contiguous();
  const Tensor dense_right = right.stride(1) == 1 ? right : right.contiguous();
  const int64_t rows = left.size(0);
  const int64_t depth = left.size(1);
  const int64_t columns = right.size(1);
  // A transposed operand is read a few of its stored rows at a time, so that they stay in the cache.
  const int64_t block = transposed ? 16 : depth;
  const auto multiply = [&](int64_t row, int64_t row_end, int64_t column, int64_t column_end) {
    for (int64_t k = 0; k < depth; k += block) {
      UnpackedProduct{
          {result.data_ptr<float>() + (row * result.stride(0)) + column, result.stride(0)},
          {lines.const_data_ptr<float>() + (row * lines.stride(0)) + (k * lines.stride(1)),
           lines.stride(transposed ? 1 : 0)},
          {dense_right.const_data_ptr<float>() + (k * dense_right.stride(0)) + column, dense_right.stride(0)},
          row_end - row,
          std::min(block, depth - k),
          column_end - column,
          transposed ? Left::kTransposed : Left::kPlain}
          .run(accumulate || k > 0);
    }
  };
  constexpr int64_t kUnit = 48;
  constexpr int64_t kWorkPerTask = int64_t{1} << 16U;
  const int64_t longer = std::max(rows, columns);
  const int64_t grain = ceil_div(kWorkPerTask, kUnit * depth * std::min(rows, columns));
  at::parallel_for(0, ceil_div(longer, kUnit), grain, [&](int64_t begin, int64_t end) {
    const int64_t last = std::min(end * kUnit, longer);
    longer == rows ? multiply(begin * kUnit, last, 0, columns) : multiply(0, rows, begin * kUnit, last);
  });
}

}  // namespace onefold::cpu
