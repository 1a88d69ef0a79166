// The entry points of the fatbin, and the block object on a card.

#include "backends/cuda/device/kernel_list.h"

namespace onefold::cuda {

struct GpuBlock : BlockPlace {
  ONEFOLD_DEVICE void sync() const { __syncthreads(); }
  ONEFOLD_DEVICE void sync_warp() const { __syncwarp(); }
  ONEFOLD_DEVICE uint32_t shuffle(uint32_t bits, int lane) const { return __shfl_sync(~0U, bits, lane); }

  ONEFOLD_DEVICE void mma(Array<float, 4>& sums, const Array<uint32_t, 4>& a, uint32_t b0,
                          uint32_t b1) const {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }

  template <bool kTransposes>
  ONEFOLD_DEVICE Array<uint32_t, 4> matrices(const Bf16* line) const {
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(line));
    Array<uint32_t, 4> x;
    if constexpr (kTransposes) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(address)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"(address)
                   : "memory");
    }
    return x;
  }

  // Through uint4, since the compiler may split the copy of a struct.
  template <typename P>
  ONEFOLD_DEVICE P read(const P* place) const {
    if constexpr (sizeof(P) == sizeof(uint4)) {
      const uint4 words = *reinterpret_cast<const uint4*>(place);
      return same_bits<P>(words);
    } else {
      return *place;
    }
  }

  template <typename P>
  ONEFOLD_DEVICE void write(P* place, const P& pack) const {
    if constexpr (sizeof(P) == sizeof(uint4)) {
      // The compiler splits some plain stores even so.
      if (__isGlobal(place)) return __stwb(reinterpret_cast<uint4*>(place), same_bits<uint4>(pack));
      *reinterpret_cast<uint4*>(place) = same_bits<uint4>(pack);
    } else {
      *place = pack;
    }
  }

  // Some warps read half a line at a time, so L2 is told to fetch all of it. It is not marked read-only,
  // for then the assembler could move it past a barrier.
  template <typename P>
  ONEFOLD_DEVICE P stream(const P* place) const {
    if constexpr (sizeof(P) == sizeof(uint4)) {
      uint4 words;
      asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "l"(__cvta_generic_to_global(place)));
      return same_bits<P>(words);
    } else {
      return *place;
    }
  }

  ONEFOLD_DEVICE uint32_t add(uint32_t* place, uint32_t value) const { return atomicAdd(place, value); }
};

// A kernel that must share a multiprocessor says among how many blocks, which bounds its registers.
template <typename Kernel>
constexpr int kResidentBlocks = 1;
template <typename Kernel>
  requires requires { Kernel::kResidentBlocks; }
constexpr int kResidentBlocks<Kernel> = Kernel::kResidentBlocks;

extern __shared__ uint4 shared_memory[];

#define ONEFOLD_DEFINE(symbol, ...)                                                                      \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__::kThreads, kResidentBlocks<__VA_ARGS__>)      \
      symbol(const __VA_ARGS__ kernel) {                                                                 \
    __builtin_assume(threadIdx.x < __VA_ARGS__::kThreads);                                               \
    kernel(GpuBlock{{blockIdx.x, static_cast<int>(threadIdx.x), __VA_ARGS__::kThreads, shared_memory}}); \
  }
ONEFOLD_CUDA_KERNEL_LIST(ONEFOLD_DEFINE)

}  // namespace onefold::cuda
