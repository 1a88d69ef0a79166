#include "backends/cpu/kernels.h"
#include "backends/cpu/transpose.h"
#include "backends/cpu/unpacked_product.h"

namespace onefold::cpu {

// Cache-blocked fp32 products. A block of the right operand is packed, and stays in the second cache while
// the left one's rows pass by, a few at a time and from the first cache.
namespace {

constexpr int64_t kTileRows = UnpackedProduct::kTileRows;
constexpr int64_t kBlockDepth = 384;
constexpr int64_t kBlockColumns = 192;
// Of a left operand whose rows are not dense, so many are packed at once.
constexpr int64_t kPackedRows = 48;

// The rows of the left matrix or the columns of the right one.
struct Lines {
  static Lines rows_of(const Tensor& x) {
    return {values_of(x), x.size(-2), x.size(-1), x.stride(-2), x.stride(-1)};
  }
  static Lines columns_of(const Tensor& x) {
    return {values_of(x), x.size(-1), x.size(-2), x.stride(-1), x.stride(-2)};
  }

  Lines part(int64_t first, int64_t most) const {
    return {data + (first * line_stride), std::min(most, count - first), depth, line_stride, depth_stride};
  }
  Lines deeper(int64_t first, int64_t most) const {
    return {data + (first * depth_stride), count, std::min(most, depth - first), line_stride, depth_stride};
  }

  const float* data;
  int64_t count;
  int64_t depth;
  int64_t line_stride;
  int64_t depth_stride;
};

// -> [panels, depth, width]
ONEFOLD_SIMD void pack(const Lines& lines, int64_t width, float* packed) {
  const auto place = [&](int64_t line, int64_t k) {
    return packed + (((line / width * lines.depth) + k) * width) + (line % width);
  };
  if (lines.line_stride == 1) {
    constexpr int64_t kAhead = 6;
    for (int64_t k = 0; k < lines.depth; ++k) {
      const float* from = lines.data + (k * lines.depth_stride);
      float* to = packed + (k * width);
      for (int64_t first = 0; first < lines.count; first += width, to += lines.depth * width) {
        for_each_span(std::min(width, lines.count - first), [&](Span span) ONEFOLD_SIMD {
          __builtin_prefetch(from + first + span.first + (kAhead * lines.depth_stride));
          span.store(to, span.load(from + first));
        });
      }
    }
    return;
  }
  for (int64_t first = 0; first < lines.count; first += kLanes) {
    const Lines some = lines.part(first, kLanes);
    float* to = place(first, 0);
    int64_t k = 0;
    for (; some.count == kLanes && some.depth_stride == 1 && k + kLanes <= some.depth; k += kLanes) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < 4; ++i)
        __builtin_prefetch(some.data + ((kLanes + (k / 2 % kLanes) + i) * some.line_stride) + k);
      transpose_square(some.data + k, some.line_stride, to + (k * width), width);
    }
    for (; k < some.depth; ++k) {
      for (int64_t i = 0; i < some.count; ++i)
        to[(k * width) + i] = some.data[(i * some.line_stride) + (k * some.depth_stride)];
    }
  }
}

struct Buffers {
  alignas(WideLanes) std::array<float, kBlockDepth * kBlockColumns> right;
  alignas(WideLanes) std::array<float, kBlockDepth * kPackedRows> left;
};

struct Product {
  Product part(int64_t first_row, int64_t most_rows, int64_t first_column, int64_t most_columns) const {
    return {{result.data + (first_row * result.stride) + first_column, result.stride},
            left.part(first_row, most_rows),
            right.part(first_column, most_columns),
            accumulate};
  }

  void run_on_this_thread() const {
    static thread_local const auto buffers = std::make_unique_for_overwrite<Buffers>();
    const int64_t step = ceil_div(ceil_div(left.depth, ceil_div(left.depth, kBlockDepth)), kLanes) * kLanes;
    for (int64_t k = 0; k < left.depth; k += step) {
      const Product layer{result, left.deeper(k, step), right.deeper(k, step), accumulate || k > 0};
      for (int64_t column = 0; column < right.count; column += kBlockColumns)
        layer.part(0, left.count, column, kBlockColumns).run_block(*buffers);
    }
  }

  void run_block(Buffers& buffers) const {
    const int64_t width = UnpackedProduct::tile_columns();
    const bool is_dense = left.depth_stride == 1;
    pack(right, width, buffers.right.data());
    for (int64_t row = 0; row < left.count; row += kTileRows) {
      if (!is_dense && row % kPackedRows == 0)
        pack(left.part(row, kPackedRows), kPackedRows, buffers.left.data());
      for (int64_t column = 0; column < right.count; column += width) {
        UnpackedProduct{{result.data + (row * result.stride) + column, result.stride},
                        {is_dense ? left.data + (row * left.line_stride) : &buffers.left[row % kPackedRows],
                         is_dense ? left.line_stride : kPackedRows},
                        {&buffers.right[column * left.depth], width},
                        std::min(kTileRows, left.count - row),
                        left.depth,
                        std::min(width, right.count - column),
                        is_dense ? UnpackedProduct::Left::kPlain : UnpackedProduct::Left::kTransposed}
            .run(accumulate);
      }
    }
  }

  UnpackedProduct::Rows<float> result;
  Lines left;
  Lines right;
  bool accumulate;
};

// Each thread packs its own columns, so they divide the rows only when the columns run out or do not divide
// evenly.
std::vector<Product> divided(const Product& whole, int64_t threads) {
  // Packing a column takes about as long as multiplying it with so many rows.
  constexpr int64_t kRowsOfPacking = 24;
  const auto rounded_up = [](int64_t count, int64_t parts, int64_t unit) {
    return ceil_div(ceil_div(count, parts), unit) * unit;
  };
  int64_t rows = whole.left.count;
  int64_t columns = whole.right.count;
  for (int64_t down = 1; down <= threads; ++down) {
    const int64_t own_rows = rounded_up(whole.left.count, down, kTileRows);
    const int64_t own_columns =
        rounded_up(whole.right.count, threads / down, UnpackedProduct::tile_columns());
    if ((own_rows + kRowsOfPacking) * own_columns < (rows + kRowsOfPacking) * columns)
      std::tie(rows, columns) = std::pair(own_rows, own_columns);
  }
  std::vector<Product> parts;
  for (int64_t row = 0; row < whole.left.count; row += rows) {
    for (int64_t column = 0; column < whole.right.count; column += columns)
      parts.push_back(whole.part(row, rows, column, columns));
  }
  return parts;
}

// A product that is more than half a thread's share is divided among all of them.
void run_all(const std::vector<Product>& products) {
  const auto work = [](const Product& one) { return one.left.count * one.left.depth * one.right.count; };
  const int64_t threads = at::get_num_threads();
  int64_t total = 0;
  for (const Product& product : products) total += work(product);
  std::vector<Product> tasks;
  for (const Product& product : products) {
    if (work(product) > 0)
      std::ranges::copy(divided(product, 2 * threads * work(product) > total ? threads : 1),
                        std::back_inserter(tasks));
  }
  share_tasks(std::ssize(tasks), [&] { return [&](int64_t task) { tasks[task].run_on_this_thread(); }; });
}

// make(group, its first row, its rows)
void run_groups(const Tensor& ends, const auto& make) {
  std::vector<Product> products;
  for (int64_t group = 0, begin = 0; group < ends.size(0); begin = indices_of(ends)[group++])
    products.push_back(make(group, begin, indices_of(ends)[group] - begin));
  run_all(products);
}

}  // namespace

void blocked_product(const Tensor& result, const Tensor& left, const Tensor& right, bool accumulate) {
  run_all(
      {{{values_of(result), result.stride(0)}, Lines::rows_of(left), Lines::columns_of(right), accumulate}});
}

Tensor grouped_product(const Tensor& input, const Tensor& matrices, const Tensor& ends) {
  Tensor output = input.new_empty({input.size(0), matrices.size(2)});
  run_groups(ends, [&](int64_t group, int64_t first, int64_t rows) {
    return Product{{Rows(output).at(first), output.stride(0)},
                   Lines::rows_of(input).part(first, rows),
                   Lines::columns_of(matrices[group]),
                   /*accumulate=*/false};
  });
  return output;
}

void grouped_weight_gradient(const Tensor& sums, const Tensor& output_gradient, const Tensor& input,
                             const Tensor& ends) {
  run_groups(ends, [&](int64_t group, int64_t first, int64_t rows) {
    return Product{{Rows(sums).at(group), sums.stride(1)},
                   Lines::columns_of(output_gradient).deeper(first, rows),
                   Lines::columns_of(input).deeper(first, rows),
                   /*accumulate=*/true};
  });
}

}  // namespace onefold::cpu
