#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "trace.h"

namespace stand_in {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 60;
constexpr int64_t kSmallBytes = 1 << 20;

struct Block {
  int64_t bytes = 0;
  bool counted = false;
};

struct Heap {
  std::recursive_mutex mutex;
  std::map<uintptr_t, Block> blocks;   // device and pinned ones, by address
  std::map<uintptr_t, int64_t> holes;  // their bytes, by address
  int64_t taken = 0;
  std::atomic<bool> has_values = true;
};

// Never destroyed, since libraries call in before main and after it.
Heap& heap() {
  static auto* const instance = new Heap;
  return *instance;
}

uintptr_t number_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }
char* host_address(const void* address) { return reinterpret_cast<char*>(number_of(address) & ~kDeviceBit); }

void* map_pages(void* at, int64_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at == nullptr ? 0 : MAP_FIXED);
  return mmap(at, std::max<int64_t>(bytes, 1), protection, flags, -1, 0);
}

void* add_block(const Block& block, uintptr_t mark) {
  void* pages = map_pages(nullptr, block.bytes, PROT_READ | PROT_WRITE);
  if (pages == MAP_FAILED) return nullptr;
  const std::scoped_lock lock(heap().mutex);
  heap().blocks[number_of(pages) | mark] = block;
  return reinterpret_cast<void*>(number_of(pages) | mark);
}

void remove_block(const void* address) {
  const std::scoped_lock lock(heap().mutex);
  const auto entry = heap().blocks.extract(number_of(address));
  if (entry.empty()) return;
  map_pages(host_address(address), entry.mapped().bytes, PROT_NONE);
  if (entry.mapped().counted) heap().taken -= entry.mapped().bytes;
}

}  // namespace

int64_t total_memory() { return setting("STAND_IN_MIB", 65536) << 20; }

int64_t free_memory() {
  const std::scoped_lock lock(heap().mutex);
  return total_memory() - heap().taken;
}

bool take_memory(int64_t bytes) {
  const std::scoped_lock lock(heap().mutex);
  if (bytes > free_memory()) return false;
  heap().taken += bytes;
  return true;
}

void* allocate(int64_t bytes, bool counted) {
  log({"allocate", "device", bytes});
  return counted && !take_memory(bytes) ? nullptr : add_block({bytes, counted}, kDeviceBit);
}

void release(const void* address) {
  log({"release", "device"});
  remove_block(address);
}

void unmap(const void* address, int64_t bytes) {
  log({"release", "device"});
  const std::scoped_lock lock(heap().mutex);
  map_pages(host_address(address), bytes, PROT_READ | PROT_WRITE);
  heap().holes[number_of(address)] = bytes;
}

void remap(const void* address) {
  const std::scoped_lock lock(heap().mutex);
  heap().holes.erase(number_of(address));
}

void* allocate_pinned(int64_t bytes) {
  log({"allocate", "pinned", bytes});
  return add_block({bytes}, 0);
}

void release_pinned(const void* address) {
  log({"release", "pinned"});
  remove_block(address);
}

bool is_allocated(const void* address, int64_t bytes) {
  const std::scoped_lock lock(heap().mutex);
  const auto hole = heap().holes.upper_bound(number_of(address));
  if (hole != heap().holes.begin() && number_of(address) < std::prev(hole)->first + std::prev(hole)->second)
    return false;
  auto block = heap().blocks.upper_bound(number_of(address));
  if (block == heap().blocks.begin()) return false;
  --block;
  return number_of(address) + bytes <= block->first + block->second.bytes;
}

bool is_on_device(const void* address) { return number_of(address) >> 48 == kDeviceBit >> 48; }
bool is_pinned(const void* address) { return !is_on_device(address) && is_allocated(address, 1); }

char* on_host(const void* address, int64_t bytes) {
  if (is_on_device(address) && !is_allocated(address, bytes))
    throw Misuse("an illegal address: that device memory was freed, or never allocated");
  return host_address(address);
}

bool has_values() { return heap().has_values; }
void set_has_values(bool wanted) { heap().has_values = wanted; }
bool keeps_values(int64_t bytes) { return has_values() || bytes <= kSmallBytes; }

}  // namespace stand_in
