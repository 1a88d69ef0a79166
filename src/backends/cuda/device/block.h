#pragma once

// A kernel is a struct of its arguments, which every thread of a block calls with a block object. It uses
// nothing else of CUDA, so the tests can run the same code on the CPU. Beside BlockPlace, that object has:
//
//   sync(), sync_warp()     barriers, which every thread of the block or the warp must reach
//   shuffle(bits, lane)     that lane's bits; the whole warp takes part
//   mma(sums, a, b0, b1)    mma.sync m16n8k16 in bf16, with PTX's fragments
//   matrices<t>(line)       ldmatrix of four 8 x 8 matrices of bf16 in shared memory, transposed if t
//   read(p), write(p, x)    one access of up to 16 bytes, which must be aligned to its size
//   stream(p)               the same read, of bytes that no kernel is writing and that are wanted once
//   add(p, x)               an atomic addition of uint32_t in shared memory; returns the old value
//
// A kernel states its kThreads, and may state a struct Shared, which is then its shared memory.

#include <cmath>
#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define ONEFOLD_DEVICE __device__ __forceinline__
// An array stays in registers only if every index is a constant.
#define ONEFOLD_UNROLL _Pragma("unroll")
#else
#define ONEFOLD_DEVICE inline
#define ONEFOLD_UNROLL
#endif

namespace onefold::cuda {

constexpr int kLanes = 32;
// What every card since Ampere gives a block that asks for it.
constexpr int64_t kMostSharedBytes = int64_t{99} << 10U;

struct BlockPlace {
  ONEFOLD_DEVICE int lane() const { return thread & (kLanes - 1); }
  ONEFOLD_DEVICE int warp() const { return thread >> 5; }
  ONEFOLD_DEVICE int warps() const { return threads / kLanes; }
  // Counted through the grid.
  ONEFOLD_DEVICE int grid_warp() const { return (static_cast<int>(index) * warps()) + warp(); }

  int64_t index;
  int thread;
  int threads;
  void* shared;
};

template <typename Shared>
ONEFOLD_DEVICE Shared& shared_as(const BlockPlace& block) {
  return *static_cast<Shared*>(block.shared);
}

template <typename Kernel>
constexpr int64_t shared_bytes_of() {
  if constexpr (requires { typename Kernel::Shared; }) {
    static_assert(sizeof(typename Kernel::Shared) <= kMostSharedBytes);
    return sizeof(typename Kernel::Shared);
  } else {
    return 0;
  }
}

// std::array, std::min and std::max are host code.
template <typename T, int kCount>
struct Array {
  ONEFOLD_DEVICE T& operator[](int i) { return items[i]; }
  ONEFOLD_DEVICE const T& operator[](int i) const { return items[i]; }

  T items[kCount];  // NOLINT(modernize-avoid-c-arrays)
};

template <typename T>
ONEFOLD_DEVICE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
ONEFOLD_DEVICE T greater(T a, T b) {
  return a < b ? b : a;
}

ONEFOLD_DEVICE int parts_of(int whole, int part) { return (whole + part - 1) / part; }

}  // namespace onefold::cuda
