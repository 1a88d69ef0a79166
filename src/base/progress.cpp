#include "base/progress.h"

#include <atomic>

namespace onefold {
namespace {

std::atomic<int64_t> count = 0;

}  // namespace

void mark_progress() { count.fetch_add(1, std::memory_order_relaxed); }

int64_t progress_count() { return count; }

}  // namespace onefold
