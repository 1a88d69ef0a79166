#pragma once

#include <cstdint>

namespace onefold::cpu {

// result [rows, columns] = or += left [rows, depth] x right [depth, columns], on one thread and with the
// operands where they lie. That suits those which fit the cache, or are read only once.
struct UnpackedProduct {
  // Transposed, `left` is stored as [depth, rows].
  enum class Left : uint8_t { kPlain, kTransposed };
  template <typename T>
  struct Rows {
    T* data;
    int64_t stride;
  };

  // The sums that it keeps in registers at once.
  static constexpr int64_t kTileRows = 6;
  static int64_t tile_columns();

  void assign() const { run(/*accumulate=*/false); }
  void add() const { run(/*accumulate=*/true); }
  void run(bool accumulate) const;

  Rows<float> result;
  Rows<const float> left;
  Rows<const float> right;
  int64_t rows;
  int64_t depth;
  int64_t columns;
  Left left_is = Left::kPlain;
};

}  // namespace onefold::cpu
