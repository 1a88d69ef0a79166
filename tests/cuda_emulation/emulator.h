#pragma once

// Runs our CUDA kernels on the CPU, by their symbols. That checks their arithmetic, indices, alignment and
// barriers, and says nothing of their speed. It needs neither torch nor CUDA.

#include <stdexcept>
#include <string>
#include <string_view>

#include "backends/cuda/device/kernel_list.h"
#include "emulated_block.h"

namespace onefold::cuda {
namespace emulation {

struct Entry {
  std::string_view name;
  size_t parameter_bytes;
  int threads;
  int64_t shared_bytes;
  Multiprocessor::Body body;
};

template <typename Kernel>
constexpr Entry entry_of(std::string_view name) {
  return {name, sizeof(Kernel), Kernel::kThreads, shared_bytes_of<Kernel>(),
          [](const void* kernel, const BlockPlace& place, Multiprocessor& machine) {
            (*static_cast<const Kernel*>(kernel))(EmulatedBlock{place, &machine});
          }};
}

#define ONEFOLD_ENTRY(symbol, ...) entry_of<__VA_ARGS__>(#symbol),
inline constexpr std::array kEntries{ONEFOLD_CUDA_KERNEL_LIST(ONEFOLD_ENTRY)};
#undef ONEFOLD_ENTRY

inline const Entry* find_entry(std::string_view name) {
  const auto* found = std::ranges::find(kEntries, name, &Entry::name);
  return found == kEntries.end() ? nullptr : found;
}

// Throws std::runtime_error where a card would fault or hang.
inline void run(const Entry& entry, const void* parameter, int64_t blocks, int64_t shared_bytes) {
  const char* error = "a launch with the wrong grid or shared memory";
  if (blocks > 0 && blocks <= INT32_MAX && shared_bytes >= entry.shared_bytes &&
      shared_bytes <= kMostSharedBytes) {
    error = Multiprocessor::of_this_thread().run(entry.body, parameter, blocks, entry.threads, shared_bytes);
  }
  if (error != nullptr) throw std::runtime_error(std::string(entry.name) + ": " + error);
}

}  // namespace emulation

// 0 for a kernel that is not ours.
inline size_t parameter_bytes(std::string_view name) {
  const emulation::Entry* entry = emulation::find_entry(name);
  return entry == nullptr ? 0 : entry->parameter_bytes;
}

// False for a kernel that is not ours. `parameter` is aligned to 8 bytes.
inline bool emulate(std::string_view name, const void* parameter, int64_t blocks, int64_t shared_bytes) {
  const emulation::Entry* entry = emulation::find_entry(name);
  if (entry != nullptr) emulation::run(*entry, parameter, blocks, shared_bytes);
  return entry != nullptr;
}

}  // namespace onefold::cuda
