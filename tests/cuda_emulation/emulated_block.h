#pragma once

#include "backends/cuda/device/values.h"
#include "multiprocessor.h"

namespace onefold::cuda::emulation {

// The block object that device/block.h describes.
struct EmulatedBlock : BlockPlace {
  void sync() const { machine->meet(Meeting::kBlockBarrier); }
  void sync_warp() const { machine->meet(Meeting::kWarpBarrier); }

  uint32_t shuffle(uint32_t bits, int source) const {
    auto& words = machine->next_exchange().words;
    words[lane()] = bits;
    machine->meet(Meeting::kShuffle);
    return words[source & (kLanes - 1)];
  }

  // The layouts are those of "Matrix Fragments for mma.m16n8k16 with floating point type" in the PTX manual.
  [[gnu::noinline]] void mma(Array<float, 4>& sums, const Array<uint32_t, 4>& a, uint32_t b0,
                             uint32_t b1) const {
    auto& exchange = machine->next_exchange();
    const int group = lane() / 4;
    const int pair = lane() % 4 * 2;
    for (int i = 0; i < 4; ++i) {
      float* place = &exchange.a[group + (i % 2 * 8)][pair + (i / 2 * 8)];
      place[0] = low_half(a[i]);
      place[1] = high_half(a[i]);
    }
    exchange.b[pair][group] = low_half(b0);
    exchange.b[pair + 1][group] = high_half(b0);
    exchange.b[pair + 8][group] = low_half(b1);
    exchange.b[pair + 9][group] = high_half(b1);
    machine->meet(Meeting::kMma);
    Array<float, 4> products{};
    for (int depth = 0; depth < 16; ++depth) {
      products[0] += exchange.a[group][depth] * exchange.b[depth][pair];
      products[1] += exchange.a[group][depth] * exchange.b[depth][pair + 1];
      products[2] += exchange.a[group + 8][depth] * exchange.b[depth][pair];
      products[3] += exchange.a[group + 8][depth] * exchange.b[depth][pair + 1];
    }
    for (int i = 0; i < 4; ++i) sums[i] += products[i];
  }

  // As "ldmatrix" in the manual: lanes 8m to 8m + 7 name the lines of matrix m, and lane l gets its line l /
  // 4, at columns 2 (l % 4) and the next.
  template <bool kTransposes>
  [[gnu::noinline]] Array<uint32_t, 4> matrices(const Bf16* line) const {
    auto& lines = machine->next_exchange().lines;
    if (static_cast<size_t>(reinterpret_cast<const char*>(line) - static_cast<char*>(shared)) >=
        kMostSharedBytes)
      machine->stop("a matrix outside shared memory");
    memcpy(lines[lane()].data(), aligned(line, sizeof(lines[0])), sizeof(lines[0]));
    machine->meet(Meeting::kMatrices);
    Array<uint32_t, 4> pairs;
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto bits = [&](int column) -> uint32_t {
        return kTransposes ? lines[(8 * matrix) + column][lane() / 4]
                           : lines[(8 * matrix) + (lane() / 4)][column];
      };
      pairs[matrix] = bits(lane() % 4 * 2) | (bits((lane() % 4 * 2) + 1) << 16U);
    }
    return pairs;
  }

  template <typename P>
  P read(const P* place) const {
    P pack;
    memcpy(&pack, aligned(place, sizeof(P)), sizeof(P));
    return pack;
  }

  template <typename P>
  void write(P* place, const P& pack) const {
    aligned(place, sizeof(P));
    memcpy(place, &pack, sizeof(P));
  }

  template <typename P>
  P stream(const P* place) const {
    machine->streamed_bytes += sizeof(P);
    return read(place);
  }

  static uint32_t add(uint32_t* place, uint32_t value) {
    const uint32_t old = *place;
    *place += value;
    return old;
  }

  const void* aligned(const void* place, size_t bytes) const {
    // Volatile, or the compiler would take the alignment of the pointer's type on trust.
    const volatile auto address = reinterpret_cast<uintptr_t>(place);
    if (address % bytes != 0) machine->stop("a misaligned access");
    return place;
  }

  Multiprocessor* machine;
};

}  // namespace onefold::cuda::emulation
