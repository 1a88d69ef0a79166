#pragma once

#include "backends/cuda/device/tiles.h"

namespace onefold::cuda {

// Products over groups of consecutive rows, whose ends only the device knows. A block computes a square of
// the result.
struct GroupedTiles {
  static constexpr int kThreads = kTileThreads;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kSide = 128;
  static constexpr int kDepth = 32;
  using Square = Sums<kSide, kSide>;
  using Wide = Tile<kDepth, kSide>;
  using Tall = Tile<kSide, kDepth>;

  // An operand's tile holds its depth in either direction.
  template <typename Left, typename Right>
  struct Operands {
    // A Wide left operand and a Tall right one are transposed.
    ONEFOLD_DEVICE Square product(const auto& block, Matrix<const Bf16> a, Matrix<const Bf16> b) {
      Square sums;
      auto next_left = fetch<Left>(block, a);
      auto next_right = fetch<Right>(block, b);
      while ((std::is_same_v<Left, Wide> ? a.rows : a.columns) > -kDepth) {
        left.put(block, next_left);
        right.put(block, next_right);
        block.sync();
        next_left = fetch<Left>(block, a);
        next_right = fetch<Right>(block, b);
        sums.add_product(block, oriented<Tall>(left), oriented<Wide>(right));
        block.sync();
      }
      return sums;
    }

    // And moves on in depth.
    template <typename Own>
    ONEFOLD_DEVICE static auto fetch(const auto& block, Matrix<const Bf16>& matrix) {
      const auto part = Own::fetch(block, matrix);
      matrix = std::is_same_v<Own, Wide> ? matrix.from(kDepth, 0) : matrix.from(0, kDepth);
      return part;
    }

    template <typename Wanted, typename Own>
    ONEFOLD_DEVICE static decltype(auto) oriented(const Own& tile) {
      if constexpr (std::is_same_v<Own, Wanted>) {
        return tile.stored();
      } else {
        return transposed(tile);
      }
    }

    Left left;
    Right right;
  };

  ONEFOLD_DEVICE int begin(int group) const { return group == 0 ? 0 : ends[group - 1]; }

  template <typename T>
  ONEFOLD_DEVICE Matrix<T> rows_of(const Rows<T>& all, int group, int columns) const {
    return {all[begin(group)], static_cast<int>(all.stride), ends[group] - begin(group), columns};
  }

  const int32_t* ends;
  int groups;
  int inputs;
  int outputs;
};

// sums [groups, outputs, inputs] += each group's output gradient, transposed, x its input.
struct GroupedGradient : GroupedTiles {
  using Shared = Operands<Wide, Wide>;

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int across = parts_of(inputs, kSide);
    const int down = parts_of(outputs, kSide);
    const int index = static_cast<int>(block.index);
    const int group = index / across / down;
    const int first_output = index / across % down * kSide;
    const int first_input = index % across * kSide;
    if (ends[group] == begin(group)) return;
    Square square = shared_as<Shared>(block).product(
        block, rows_of(output_gradient, group, outputs).from(0, first_output),
        rows_of(input, group, inputs).from(0, first_input));
    Square::for_each_pair(block, [&](int i, int row, int column) {
      if (first_output + row >= outputs || first_input + column >= inputs) return;
      auto* place = pack_at<2>(sums(group, first_output + row) + first_input + column);
      const auto old = block.read(place);
      block.write(place, Pack<float, 2>::of({old[0] + square[i], old[1] + square[i + 1]}));
    });
  }

  Rows<const Bf16> output_gradient;
  Rows<const Bf16> input;
  Heads<float> sums;
};

// output = each group's input x its matrix, which is stored as [inputs, outputs], or else as [outputs,
// inputs]. There are blocks for as many squares as the rows could need.
template <bool kIsTransposed>
struct GroupedProduct : GroupedTiles {
  struct Shared : Operands<Tall, std::conditional_t<kIsTransposed, Tall, Wide>> {
    Matrix<Bf16> result;  // here, since no register is free during the product
  };

  ONEFOLD_DEVICE void operator()(const auto& block) const {
    const int across = parts_of(outputs, kSide);
    const int first_output = static_cast<int>(block.index) % across * kSide;
    int down = static_cast<int>(block.index) / across;
    int group = 0;
    for (; group < groups && down * kSide >= ends[group] - begin(group); ++group)
      down -= parts_of(ends[group] - begin(group), kSide);
    if (group == groups) return;
    if (block.thread == 0)
      shared_as<Shared>(block).result = rows_of(output, group, outputs).from(down * kSide, first_output);

    const Matrix<const Bf16> matrix{matrices(group, 0), static_cast<int>(matrices.head_stride),
                                    kIsTransposed ? outputs : inputs, kIsTransposed ? inputs : outputs};
    Square square = shared_as<Shared>(block).product(
        block, rows_of(input, group, inputs).from(down * kSide, 0),
        kIsTransposed ? matrix.from(first_output, 0) : matrix.from(0, first_output));
    const Matrix<Bf16> result = shared_as<Shared>(block).result;
    Square::for_each_pair(block, [&](int i, int row, int column) {
      if (row < result.rows && column < result.columns)
        block.write(reinterpret_cast<uint32_t*>(result.from(row, column).data),
                    bf16_pair(square[i], square[i + 1]));
    });
  }

  Rows<const Bf16> input;
  Heads<const Bf16> matrices;
  Rows<Bf16> output;
};

}  // namespace onefold::cuda
