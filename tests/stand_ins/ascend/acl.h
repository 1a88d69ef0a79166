// What the parts of this CANN share. Each of its functions declares only the leading parameters that it uses.
#pragma once

#include <functional>

#include "driver/streams.h"

namespace stand_in::ascend {

constexpr int kNoContext = 107002;
constexpr int kOutOfMemory = 207001;
constexpr int kRuntimeError = 507899;

// Stores a function's result, and gives its status.
template <typename T>
int give(T* result, auto value) {
  *result = static_cast<T>(value);
  return 0;
}

// 0, or an error whose reason is printed, and kept for aclGetRecentErrMsg.
int checked(const std::function<void()>& action);

// By the host's numbering, of which a process may see only a part. Negative until one is open.
int opened_card();

// Does it now, or when the stream is no longer held by a replay that waits for its update.
int in_order(Handle stream, std::function<void()> action);
bool is_held(Handle stream);

}  // namespace stand_in::ascend
