// Allocations and copies.

#include "driver/memory.h"

#include <map>
#include <mutex>

#include "ascend/acl.h"

namespace stand_in::ascend {
namespace {

// The pages of an expandable segment, which are only counted.
struct Pages {
  int64_t bytes;
};

std::mutex mappings_mutex;
std::map<const void*, int64_t> mapped_bytes;

int give_block(void** result, void* block) { return block == nullptr ? kOutOfMemory : give(result, block); }

}  // namespace

extern "C" {

int aclrtGetMemInfo(int /*kind*/, size_t* free, size_t* total) {
  give(free, free_memory());
  return give(total, total_memory());
}

int aclrtMalloc(void** block, int64_t bytes) { return give_block(block, allocate(bytes)); }
int aclrtMallocAlign32(void** block, int64_t bytes) { return aclrtMalloc(block, bytes); }

int aclrtFree(void* block) {
  return checked([&] { release(block); });
}

int aclrtReserveMemAddress(void** start, int64_t bytes) {
  return give_block(start, allocate(bytes, /*counted=*/false));
}

int aclrtReleaseMemAddress(void* start) { return aclrtFree(start); }

int aclrtMallocPhysical(Pages** pages, int64_t bytes) {
  log({"allocate", "device", bytes});
  return take_memory(bytes) ? give(pages, new Pages{bytes}) : kOutOfMemory;
}

int aclrtFreePhysical(Pages* pages) {
  take_memory(-pages->bytes);
  delete pages;
  return 0;
}

int aclrtMapMem(void* address, int64_t bytes) {
  const std::scoped_lock lock(mappings_mutex);
  mapped_bytes[address] = bytes;
  remap(address);
  return 0;
}

int aclrtUnmapMem(void* address) {
  const std::scoped_lock lock(mappings_mutex);
  unmap(address, mapped_bytes.extract(address).mapped());
  return 0;
}

int aclrtMallocHost(void** block, int64_t bytes) { return give_block(block, allocate_pinned(bytes)); }
int aclrtMallocHostWithCfg(void** block, int64_t bytes) { return aclrtMallocHost(block, bytes); }

int aclrtFreeHost(void* block) {
  return checked([&] { release_pinned(block); });
}

// torch_npu asks this of host memory, to know whether a copy may go on in the background.
int aclrtPointerGetAttributes(const void* address, int* card_and_place) {
  constexpr int kPinned = 0;
  constexpr int kUnregistered = 2;
  card_and_place[0] = 0;
  return give(&card_and_place[1], is_pinned(address) ? kPinned : kUnregistered);
}

int aclrtMemcpyAsync(void* to, int64_t /*room*/, const void* from, int64_t bytes, int /*kind*/,
                     Handle stream) {
  return in_order(stream, [=] { copy(stream, to, from, bytes); });
}

int aclrtMemcpyAsyncWithCondition(void* to, int64_t room, const void* from, int64_t bytes, int kind,
                                  Handle stream) {
  return aclrtMemcpyAsync(to, room, from, bytes, kind, stream);
}

// It belongs to no stream. torch_npu has waited for the current one.
int aclrtMemcpy(void* to, int64_t /*room*/, const void* from, int64_t bytes) {
  return checked([&] {
    if (is_any_capturing()) throw Misuse("a blocking copy inside a capture");
    copy(nullptr, to, from, bytes);
    query_stream(nullptr);
  });
}

int aclrtMemsetAsync(void* to, int64_t /*room*/, int value, int64_t bytes, Handle stream) {
  return in_order(stream, [=] { fill(stream, to, value, bytes); });
}

int aclrtMemset(void* to, int64_t /*room*/, int value, int64_t bytes) {
  return checked([&] { fill(nullptr, to, value, bytes); });
}

}  // extern "C"
}  // namespace stand_in::ascend
