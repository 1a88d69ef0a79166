#pragma once

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "backends/cuda/device/block.h"
#include "fiber.h"

namespace onefold::cuda::emulation {

enum class Meeting : uint8_t { kShuffle, kMma, kMatrices, kWarpBarrier, kBlockBarrier, kExit };

// Runs one block at a time, with a fiber for each thread.
//
// A lane runs until it must meet its warp, and a warp until it must meet its block. So each gets as far ahead
// of the others as a card allows, and a missing barrier gives a wrong result. Odd blocks run their threads in
// reverse, for the hazards that point the other way.
class Multiprocessor {
 public:
  using Body = void (*)(const void* kernel, const BlockPlace&, Multiprocessor&);

  // What lanes hand each other. A lane may be one meeting ahead of another, so meetings alternate between
  // two.
  struct Exchange {
    std::array<uint32_t, kLanes> words;
    std::array<std::array<uint16_t, 8>, kLanes> lines;
    std::array<std::array<float, 16>, 16> a;  // [row, depth]
    std::array<std::array<float, 8>, 16> b;   // [depth, column]
  };

  static Multiprocessor& of_this_thread() {
    static thread_local const auto own = std::make_unique<Multiprocessor>();
    return *own;
  }

  // Returns null, or what went wrong.
  const char* run(Body body, const void* kernel, int64_t blocks, int threads, int64_t shared_bytes) {
    body_ = body;
    kernel_ = kernel;
    threads_ = threads;
    error_ = nullptr;
    for (int turn = 0; turn < threads; ++turn) {
      auto& stack = (*stacks_)[turn];
#ifdef __SANITIZE_ADDRESS__
      // The frames of the last launch never returned.
      ASAN_UNPOISON_MEMORY_REGION(stack.data(), stack.size());
#endif
      fibers_[turn].prepare(stack, run_thread);
    }
    // As floats these are NaN.
    const std::span shared(shared_.data(), shared_bytes == 0 ? 0 : shared_bytes + kGuardBytes);
    for (block_ = 0; block_ < blocks && error_ == nullptr; ++block_) {
      std::ranges::fill(shared, kPoison);
      turn_ = 0;
      exchanges_made_.fill(0);
      caller_.switch_to(fibers_[0]);
      if (!std::ranges::all_of(shared.subspan(shared_bytes), [](std::byte x) { return x == kPoison; }))
        error_ = "a write beyond its shared memory";
    }
    return error_;
  }

  Exchange& next_exchange() { return exchanges_[exchanges_made_[turn_ % kLanes]++ % 2]; }

  // Returns when all who take part have come.
  [[gnu::always_inline]] void meet(Meeting meeting) {
    const unsigned turn = turn_;
    const unsigned lane = turn % kLanes;
    if (lane == 0) warp_meeting_ = meeting;
    if (meeting != warp_meeting_) stop("the lanes of a warp wait at different places");
    fibers_[turn].switch_to(lane + 1 < kLanes ? fibers_[++turn_] : after_warp(meeting));
  }

  // Abandons the launch. An exception could not leave the fiber.
  void stop(const char* error) {
    error_ = error;
    fibers_[turn_].switch_to(caller_);
  }

  // All that kernels have read with stream(): keys, values, logits and the tiled products' weights.
  int64_t streamed_bytes = 0;

 private:
  static constexpr int kMostThreads = 1024;
  // No power of two, or the tops of all stacks would fall in one cache set.
  static constexpr int64_t kStackBytes = (int64_t{64} << 10U) + 448;
  static constexpr int64_t kGuardBytes = 256;
  static constexpr std::byte kPoison{0xFF};
  using Stacks = std::array<std::array<std::byte, kStackBytes>, kMostThreads>;

  static void run_thread() {
    Multiprocessor& self = of_this_thread();
    while (true) {
      const int turn = static_cast<int>(self.turn_);
      const int thread = self.block_ % 2 == 0 ? turn : self.threads_ - 1 - turn;
      self.body_(self.kernel_, {self.block_, thread, self.threads_, self.shared_.data()}, self);
      self.meet(Meeting::kExit);
    }
  }

  Fiber& after_warp(Meeting meeting) {
    if (meeting < Meeting::kBlockBarrier) {
      turn_ -= kLanes - 1;
      return fibers_[turn_];
    }
    if (turn_ < kLanes) block_meeting_ = meeting;
    if (meeting != block_meeting_) stop("a warp left while others wait at a barrier");
    if (std::cmp_less(++turn_, threads_)) return fibers_[turn_];
    turn_ = 0;
    return meeting == Meeting::kExit ? caller_ : fibers_[0];
  }

  Body body_ = nullptr;
  const void* kernel_ = nullptr;
  const char* error_ = nullptr;
  int64_t block_ = 0;
  int threads_ = 0;
  unsigned turn_ = 0;  // which fiber is running
  Meeting warp_meeting_{};
  Meeting block_meeting_{};
  std::array<uint8_t, kLanes> exchanges_made_{};
  std::array<Exchange, 2> exchanges_{};
  Fiber caller_;
  std::vector<Fiber> fibers_{kMostThreads};
  // Left uninitialised, so that only the pages in use are resident.
  std::unique_ptr<Stacks> stacks_ = std::make_unique_for_overwrite<Stacks>();
  alignas(16) std::array<std::byte, kMostSharedBytes + kGuardBytes> shared_{};
};

}  // namespace onefold::cuda::emulation
