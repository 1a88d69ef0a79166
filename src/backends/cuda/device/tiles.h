#pragma once

#include "backends/cuda/device/reduce.h"

namespace onefold::cuda {

// Products of small matrices on the tensor cores, by a whole block. Operands are tiles of bf16 in shared
// memory, and sums are fp32 in registers. Nothing here has a barrier: the caller syncs between writing a tile
// and reading it.

constexpr int kTileThreads = 256;

// In global memory. Rows start on 16 bytes, and there are whole packs of columns.
template <typename T>
struct Matrix {
  ONEFOLD_DEVICE Matrix from(int row, int column) const {
    return {data + (int64_t{row} * stride) + column, stride, rows - row, columns - column};
  }

  T* data;
  int stride;
  int rows;
  int columns;
};

template <int kRowCount, int kColumnCount>
struct alignas(16) Tile {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr bool kIsTransposed = false;
  static constexpr int kPacks = kRows * kColumns / 8 / kTileThreads;

  // A thread's part of a tile. Fetching it early hides the wait for memory.
  using Part = Array<Bf16x8, kPacks>;

  // Calls use(pack, row, column) for that part.
  ONEFOLD_DEVICE static void for_part(const BlockPlace& block, auto use) {
    ONEFOLD_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const int first = ((pack * kTileThreads) + block.thread) * 8;
      use(pack, first / kColumns, first % kColumns);
    }
  }

  // From the matrix's corner, with zeros beyond its edges.
  template <typename T>
  ONEFOLD_DEVICE static Part fetch(const auto& block, const Matrix<T>& matrix) {
    Part part{};
    for_part(block, [&](int pack, int row, int column) {
      if (row < matrix.rows && column < matrix.columns)
        part[pack] = block.read(pack_at<8>(matrix.from(row, column).data));
    });
    return part;
  }
  ONEFOLD_DEVICE void put(const auto& block, const Part& part) {
    for_part(block, [&](int pack, int row, int column) {
      block.write(pack_at<8>(&lines[row][column]), part[pack]);
    });
  }
  ONEFOLD_DEVICE void copy_to(const auto& block, const Matrix<Bf16>& matrix) const {
    for_part(block, [&](int /*pack*/, int row, int column) {
      if (row < matrix.rows && column < matrix.columns)
        block.write(pack_at<8>(matrix.from(row, column).data), block.read(pack_at<8>(&lines[row][column])));
    });
  }

  ONEFOLD_DEVICE float operator()(int row, int column) const { return load(lines[row][column]); }
  ONEFOLD_DEVICE const Tile& stored() const { return *this; }

  // The padding puts eight lines in a row on different banks.
  Array<Array<Bf16, kColumns + 8>, kRows> lines;
};

template <typename Stored>
struct Transposed {
  static constexpr int kRows = Stored::kColumns;
  static constexpr int kColumns = Stored::kRows;
  static constexpr bool kIsTransposed = true;

  ONEFOLD_DEVICE const Stored& stored() const { return tile; }

  const Stored& tile;
};

template <typename Stored>
ONEFOLD_DEVICE Transposed<Stored> transposed(const Stored& tile) {
  return {tile};
}

// What each warp of a row or column of warps has found. Its sum is valid after a barrier.
template <int kWarps, int kLines>
struct PartialSums {
  ONEFOLD_DEVICE float operator[](int line) const {
    float sum = 0;
    ONEFOLD_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) sum += parts[warp][line];
    return sum;
  }

  Array<Array<float, kLines>, kWarps> parts;
};

// Four warps divide the rows, and two the columns. Sums of one shape give a thread the same places, and
// number them alike. Functions of a place take (number, row, column).
template <int kRows, int kColumns>
struct Sums {
  static constexpr int kDown = kRows / 4 / 16;
  static constexpr int kAcross = kColumns / 2 / 8;
  static constexpr int kPlaces = 4 * kDown * kAcross;
  using ByRow = PartialSums<2, kRows>;
  using ByColumn = PartialSums<4, kColumns>;

  ONEFOLD_DEVICE float& operator[](int place) { return values[place / 4][place % 4]; }

  template <typename Left, typename Right>
  ONEFOLD_DEVICE void add_product(const auto& block, const Left& left, const Right& right) {
    static_assert(Left::kRows == kRows && Left::kColumns == Right::kRows && Right::kColumns == kColumns);
    ONEFOLD_UNROLL
    for (int depth = 0; depth < Left::kColumns; depth += 16) {
      Array<Array<uint32_t, 4>, kDown> rows;
      ONEFOLD_UNROLL
      for (int i = 0; i < kDown; ++i)
        rows[i] = fragment<Left::kIsTransposed>(block, left.stored(), first_row(block) + (16 * i), depth);
      ONEFOLD_UNROLL
      for (int j = 0; j < kAcross; j += 2) {
        const auto columns =
            fragment<!Right::kIsTransposed>(block, right.stored(), first_column(block) + (8 * j), depth);
        ONEFOLD_UNROLL
        for (int i = 0; i < 2 * kDown; ++i)
          block.mma(values[(i / 2 * kAcross) + j + (i % 2)], rows[i / 2], columns[i % 2],
                    columns[2 + (i % 2)]);
      }
    }
  }

  ONEFOLD_DEVICE static void for_each(const BlockPlace& block, auto use) {
    ONEFOLD_UNROLL
    for (int place = 0; place < kPlaces; ++place) use(place, row_of(block, place), column_of(block, place));
  }

  // An even place and the next are neighbours in a row.
  ONEFOLD_DEVICE static void for_each_pair(const BlockPlace& block, auto use) {
    ONEFOLD_UNROLL
    for (int place = 0; place < kPlaces; place += 2)
      use(place, row_of(block, place), column_of(block, place));
  }

  ONEFOLD_DEVICE static void fill(const auto& block, Tile<kRows, kColumns>& tile, auto value_at) {
    for_each_pair(block, [&](int place, int row, int column) {
      const uint32_t pair = bf16_pair(value_at(place, row, column), value_at(place + 1, row, column + 1));
      block.write(reinterpret_cast<uint32_t*>(&tile.lines[row][column]), pair);
    });
  }
  ONEFOLD_DEVICE void round_to(const auto& block, Tile<kRows, kColumns>& tile) {
    fill(block, tile, [&](int place, int /*row*/, int /*column*/) { return (*this)[place]; });
  }

  ONEFOLD_DEVICE static void sum_rows(const auto& block, ByRow& result, auto value_at) {
    static_assert(kDown == 1);
    Array<float, 2> sums{};
    for_each(block,
             [&](int place, int row, int column) { sums[place / 2 % 2] += value_at(place, row, column); });
    ONEFOLD_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = over_lanes(block, sums[half], Sum{}, 4);
      if (block.lane() % 4 == 0) result.parts[block.warp() % 2][row_of(block, 2 * half)] = sum;
    }
  }

  ONEFOLD_DEVICE void sum_columns(const auto& block, ByColumn& result) {
    static_assert(kDown == 1);
    for_each(block, [&](int place, int /*row*/, int column) {
      if (place % 4 >= 2) return;
      float sum = (*this)[place] + values[place / 4][2 + (place % 2)];
      ONEFOLD_UNROLL
      for (int distance = 4; distance < kLanes; distance *= 2)
        sum += from_lane(block, sum, block.lane() ^ distance);
      if (block.lane() < 4) result.parts[block.warp() / 2][column] = sum;
    });
  }

  ONEFOLD_DEVICE static int first_row(const BlockPlace& block) { return block.warp() / 2 * (kRows / 4); }
  ONEFOLD_DEVICE static int first_column(const BlockPlace& block) {
    return block.warp() % 2 * (kColumns / 2);
  }
  ONEFOLD_DEVICE static int row_of(const BlockPlace& block, int place) {
    return first_row(block) + (place / 4 / kAcross * 16) + (place / 2 % 2 * 8) + (block.lane() / 4);
  }
  ONEFOLD_DEVICE static int column_of(const BlockPlace& block, int place) {
    return first_column(block) + (place / 4 % kAcross * 8) + (block.lane() % 4 * 2) + (place % 2);
  }

  // Of 16 rows of the left operand or columns of the right one, 16 deep. kDeepLines says that the tile's own
  // rows count the depth.
  template <bool kDeepLines>
  ONEFOLD_DEVICE static Array<uint32_t, 4> fragment(const auto& block, const auto& tile, int first,
                                                    int depth) {
    const int across = first + (block.lane() / 8 % 2 * 8);
    const int deep = depth + (block.lane() / 16 * 8);
    const int line = block.lane() % 8;
    return block.template matrices<kDeepLines>(kDeepLines ? &tile.lines[deep + line][across]
                                                          : &tile.lines[across + line][deep]);
  }

  Array<Array<float, 4>, kDown * kAcross> values{};
};

}  // namespace onefold::cuda
