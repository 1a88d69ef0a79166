// What the files of the CUDA stand-in share. Each function of the vendor's declares only the leading
// parameters that it uses.
#pragma once

#include <driver_types.h>

#include <utility>

#include "driver/streams.h"

namespace stand_in::cuda {

constexpr int kSharedBytes = 227 << 10;
constexpr int kSharedBytesWithoutAsking = 48 << 10;

inline thread_local int last_error = 0;

inline int failing(int error) { return error == 0 ? 0 : last_error = error; }
int checked(int error, const auto& action) { return failing(status_of(error, action)); }

template <typename T>
int give(T* result, const auto& value) {
  if (result != nullptr) *result = value;
  return 0;
}

inline int give_handle(void** handle) { return give(handle, new_handle()); }

}  // namespace stand_in::cuda

// Of a call that has no effect here.
#define STAND_IN_IDLE(name) \
  int name() { return 0; }
