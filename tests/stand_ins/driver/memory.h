// A device's memory is host memory under another address, so host code that follows a pointer to it crashes.
#pragma once

#include <cstdint>

namespace stand_in {

// Of $STAND_IN_MIB.
int64_t total_memory();
int64_t free_memory();
// Only counts. False if that much is not left; a negative number gives it back.
bool take_memory(int64_t bytes);

// Null if that much is not left. Addresses that are not `counted` stand for a range whose pages come later.
void* allocate(int64_t bytes, bool counted = true);
// The address is never used again, so a graph that still has it fails.
void release(const void* address);

// Takes pages from such a range, and what they held, or gives it pages again.
void unmap(const void* address, int64_t bytes);
void remap(const void* address);

void* allocate_pinned(int64_t bytes);
void release_pinned(const void* address);

bool is_allocated(const void* address, int64_t bytes);
bool is_on_device(const void* address);
bool is_pinned(const void* address);
// Where the host finds it. A Misuse for device memory that is not allocated; host addresses stay as they are.
char* on_host(const void* address, int64_t bytes = 0);

// Without values, large ranges of memory are never touched, so a model of any size fits.
bool has_values();
void set_has_values(bool wanted);
// Small ranges keep theirs, because they hold the indices and counts that steer the host.
bool keeps_values(int64_t bytes);

}  // namespace stand_in
