// Streams, events and graphs. Work is done as it is submitted, or put on a tape while its stream captures.
// So a race between streams does not show, but one between the host and a copy of pinned memory does.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "trace.h"

namespace stand_in {

// Of a stream or an event. Any distinct values will do.
using Handle = const void*;
void* new_handle();

struct Task {
  Event event;                 // not logged if it has no kind
  std::function<void()> work;  // may be empty; it must hold addresses, and own no device memory
};
using Tape = std::shared_ptr<std::vector<Task>>;

void submit(Handle stream, Task task);
void copy(Handle stream, void* to, const void* from, int64_t bytes);
void fill(Handle stream, void* to, int value, int64_t bytes);
// While shadow.py supplies an op's values, the op's own copies and fills leave device memory alone.
void set_shadowed(Handle stream, bool shadowed);
bool is_shadowed(Handle stream);

void record_event(Handle event, Handle stream);
// If the event was recorded in a capture, the stream joins that capture.
void stream_waits(Handle stream, Handle event);

// Of the host. Each is a Misuse within a capture, and spoils it.
void wait_for_stream(Handle stream);
void wait_for_event(Handle event);
void wait_for_device();
// The answer is always "done". The host has then seen as much as after a wait, but none is logged.
void query_event(Handle event);
void query_stream(Handle stream);

// The end of what a stream has been given so far.
struct Mark {
  Handle stream = nullptr;
  int64_t number = 0;
};
Mark mark(Handle stream);
// Whether the host has waited for it, or has made `stream` wait for it.
bool precedes(const Mark& earlier, Handle stream);

// A capture on a stream that captures already becomes one task of the outer one. Given a tape, it replaces
// what is on it, also for the graphs that it is a part of.
void begin_capture(Handle stream, Tape tape = nullptr);
// A Misuse if the capture was spoiled, or if the fault "capture" is planted.
Tape end_capture(Handle stream);
// Null if it does not capture.
Tape capture_of(Handle stream);
// Differs from one capture to the next. 0 if it does not capture.
uintptr_t capture_number(Handle stream);
bool is_any_capturing();
// Does nothing if the fault "replay" is planted.
void replay(const Tape& tape, Handle stream);

}  // namespace stand_in
