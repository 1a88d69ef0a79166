// A cache-blocked fp32 product, for processors on which LibTorch's BLAS stays well below the peak.

#include <array>
#include <cstring>

#include <ATen/Parallel.h>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd.h"

namespace onefold::cpu {
namespace {

constexpr int64_t kTileRows = 6;
constexpr int64_t kTileColumns = 2 * kLanes;
// A tile's columns stay in L1, a block's rows in L2, and a block's columns in L3.
constexpr int64_t kBlockDepth = 288;
constexpr int64_t kBlockRows = 24 * kTileRows;
constexpr int64_t kBlockColumns = 128 * kTileColumns;

// The rows of the left matrix or the columns of the right one.
struct Lines {
  const float* data;
  int64_t count;
  int64_t line_stride;
  int64_t depth_stride;

  Lines part(int64_t first, int64_t most, int64_t first_depth = 0) const {
    return {data + (first * line_stride) + (first_depth * depth_stride), std::min(most, count - first),
            line_stride, depth_stride};
  }
};

// Where sums go: `stride` apart from row to row.
struct Target {
  float* data;
  int64_t stride;
  bool accumulate;

  Target at(int64_t row, int64_t column) const {
    return {data + (row * stride) + column, stride, accumulate};
  }
};

// -> [tiles, depth, kWidth]. The last tile repeats its last line.
template <int64_t kWidth>
ONEFOLD_SIMD void pack(const Lines& lines, int64_t depth, float* packed) {
  for (int64_t first = 0; first < lines.count; first += kWidth) {
    const Lines tile = lines.part(first, kWidth);
    const bool adjacent = tile.line_stride == 1 && tile.count == kWidth;
    std::array<int64_t, kWidth> offsets{};
    for (int64_t i = 0; i < kWidth; ++i) offsets[i] = std::min(i, tile.count - 1) * tile.line_stride;
    for (int64_t k = 0; k < depth; ++k, packed += kWidth) {
      const float* source = tile.data + (k * tile.depth_stride);
      if (adjacent) {
        __builtin_prefetch(source + (2 * kTileColumns));
        std::memcpy(packed, source, kWidth * sizeof(float));
      } else {
#pragma GCC unroll 16
        for (int64_t i = 0; i < kWidth; ++i) packed[i] = source[offsets[i]];
      }
    }
  }
}

ONEFOLD_SIMD void multiply_tile(const float* left, const float* right, int64_t depth, const Target& target) {
#pragma GCC unroll 6
  for (int64_t i = 0; i < kTileRows; ++i) __builtin_prefetch(target.at(i, kTileColumns - 1).data);
  std::array<std::array<Lanes, 2>, kTileRows> sums{};
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    const auto* columns = reinterpret_cast<const Lanes*>(right + (k * kTileColumns));
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTileRows; ++i) {
      sums[i][0] += left[(k * kTileRows) + i] * columns[0];
      sums[i][1] += left[(k * kTileRows) + i] * columns[1];
    }
  }
#pragma GCC unroll 12
  for (int64_t i = 0; i < 2 * kTileRows; ++i) {
    float* place = target.at(i / 2, i % 2 * kLanes).data;
    Lanes total{};
    if (target.accumulate) std::memcpy(&total, place, sizeof(total));
    total += sums[i / 2][i % 2];
    std::memcpy(place, &total, sizeof(total));
  }
}

void multiply_edge_tile(const float* left, const float* right, int64_t depth, const Target& target,
                        int64_t rows, int64_t columns) {
  std::array<float, kTileRows * kTileColumns> tile{};
  multiply_tile(left, right, depth, {tile.data(), kTileColumns, /*accumulate=*/false});
  for (int64_t i = 0; i < rows * columns; ++i) {
    float& place = *target.at(i / columns, i % columns).data;
    place = (target.accumulate ? place : 0) + tile[(i / columns * kTileColumns) + (i % columns)];
  }
}

void multiply_block(const float* left, int64_t rows, const float* right, int64_t columns, int64_t depth,
                    const Target& target) {
  for (int64_t j = 0; j < columns; j += kTileColumns) {
    for (int64_t i = 0; i < rows; i += kTileRows) {
      if (i + kTileRows <= rows && j + kTileColumns <= columns) {
        multiply_tile(left + (i * depth), right + (j * depth), depth, target.at(i, j));
      } else {
        multiply_edge_tile(left + (i * depth), right + (j * depth), depth, target.at(i, j),
                           std::min(kTileRows, rows - i), std::min(kTileColumns, columns - j));
      }
    }
  }
}

void multiply_on_one_thread(const Lines& rows, const Lines& columns, int64_t full_depth, Target target) {
  std::vector<float> left(kBlockRows * kBlockDepth);
  const Tensor aligned = at::empty({kBlockColumns, kBlockDepth}, at::kFloat);
  auto* right = aligned.data_ptr<float>();
  for (int64_t k = 0; k < full_depth; k += kBlockDepth, target.accumulate = true) {
    const int64_t depth = std::min(kBlockDepth, full_depth - k);
    for (int64_t j = 0; j < columns.count; j += kBlockColumns) {
      const Lines block_columns = columns.part(j, kBlockColumns, k);
      pack<kTileColumns>(block_columns, depth, right);
      for (int64_t i = 0; i < rows.count; i += kBlockRows) {
        const Lines block_rows = rows.part(i, kBlockRows, k);
        pack<kTileRows>(block_rows, depth, left.data());
        multiply_block(left.data(), block_rows.count, right, block_columns.count, depth, target.at(i, j));
      }
    }
  }
}

}  // namespace

void blocked_product(const Tensor& result, const Tensor& left, const Tensor& right, bool accumulate) {
  const Lines rows{left.const_data_ptr<float>(), left.size(0), left.stride(0), left.stride(1)};
  const Lines columns{right.const_data_ptr<float>(), right.size(1), right.stride(1), right.stride(0)};
  const Target target{result.data_ptr<float>(), result.stride(0), accumulate};
  // Threads share out the longer side, and each packs the shorter one for itself.
  const bool by_rows = rows.count > columns.count;
  const int64_t unit = by_rows ? kTileRows : kTileColumns;
  at::parallel_for(
      0, ceil_div(std::max(rows.count, columns.count), unit), /*grain_size=*/1,
      [&](int64_t begin, int64_t end) {
        const int64_t first = begin * unit;
        const int64_t count = (end - begin) * unit;
        if (by_rows) {
          multiply_on_one_thread(rows.part(first, count), columns, left.size(1), target.at(first, 0));
        } else {
          multiply_on_one_thread(rows, columns.part(first, count), left.size(1), target.at(0, first));
        }
      });
}

}  // namespace onefold::cpu
