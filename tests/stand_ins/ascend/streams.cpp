// Streams, events and graphs.
//
// Before each op whose host-side arguments can be updated, a graph waits for a flag and clears it. The update
// rewrites the op's task group and sets the flag. A replay holds its stream until all its flags are set.

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "ascend/acl.h"

namespace stand_in::ascend {
namespace {

struct Graph {
  Tape tape;
  std::vector<const void*> flags;
  Mark last_replay;
};

struct TaskGroup {
  Tape tape;
  const Graph* graph;
};

struct Waiting {
  std::function<void()> action;
  std::vector<const void*> flags;
};

struct Schedule {
  std::recursive_mutex mutex;
  std::map<Handle, std::deque<Waiting>> backlogs;
  std::set<const void*> set_flags;
  std::multiset<Handle> unreached_events;
  Graph* capturing = nullptr;
};

Schedule& schedule() {
  static auto* const instance = new Schedule;
  return *instance;
}

void advance(std::deque<Waiting>& backlog) {
  const auto is_set = [](const void* flag) { return schedule().set_flags.contains(flag); };
  while (!backlog.empty() && std::ranges::all_of(backlog.front().flags, is_set)) {
    const Waiting next = std::move(backlog.front());
    backlog.pop_front();
    for (const void* flag : next.flags) schedule().set_flags.erase(flag);
    next.action();
  }
}

int enqueue(Handle stream, Waiting waiting) {
  return checked([&] {
    const std::scoped_lock lock(schedule().mutex);
    schedule().backlogs[stream].push_back(std::move(waiting));
    advance(schedule().backlogs[stream]);
  });
}

bool is_unreached(Handle event) {
  const std::scoped_lock lock(schedule().mutex);
  return schedule().unreached_events.contains(event);
}

bool is_any_held() {
  const std::scoped_lock lock(schedule().mutex);
  return std::ranges::any_of(schedule().backlogs, [](const auto& entry) { return !entry.second.empty(); });
}

// Afterwards the held work is gone, so that the process can still end.
int wait_unless(bool would_hang, const std::function<void()>& wait) {
  return checked([&] {
    if (would_hang) {
      const std::scoped_lock lock(schedule().mutex);
      schedule().backlogs.clear();
      schedule().unreached_events.clear();
      throw Misuse("this wait would never end, since a replay before it has had no update");
    }
    wait();
  });
}

}  // namespace

int in_order(Handle stream, std::function<void()> action) { return enqueue(stream, {std::move(action), {}}); }

bool is_held(Handle stream) {
  const std::scoped_lock lock(schedule().mutex);
  return !schedule().backlogs[stream].empty();
}

extern "C" {

int aclrtCreateStream(void** stream) { return give(stream, new_handle()); }
int aclrtCreateStreamWithConfig(void** stream) { return give(stream, new_handle()); }
int aclrtCreateEventWithFlag(void** event) { return give(event, new_handle()); }
int aclrtCreateEventExWithFlag(void** event) { return give(event, new_handle()); }
int aclrtStreamGetId(intptr_t stream, int* id) { return give(id, stream / 16); }
int aclrtEventElapsedTime(float* milliseconds) { return give(milliseconds, 1); }

int aclrtRecordEvent(Handle event, Handle stream) {
  const std::scoped_lock lock(schedule().mutex);
  schedule().unreached_events.insert(event);
  return in_order(stream, [=] {
    schedule().unreached_events.extract(event);
    record_event(event, stream);
  });
}

int aclrtStreamWaitEvent(Handle stream, Handle event) {
  return wait_unless(is_unreached(event), [=] { stream_waits(stream, event); });
}

int aclrtStreamQuery(Handle stream, int* is_busy) {
  *is_busy = static_cast<int>(is_held(stream));
  return *is_busy != 0 ? 0 : checked([=] { query_stream(stream); });
}

int aclrtQueryEventStatus(Handle event, int* is_reached) {
  *is_reached = static_cast<int>(!is_unreached(event));
  return *is_reached == 0 ? 0 : checked([=] { query_event(event); });
}

int aclrtQueryEventWaitStatus(Handle /*event*/, int* is_awaited) { return give(is_awaited, 0); }

int aclrtSynchronizeStream(Handle stream) {
  return wait_unless(is_held(stream), [=] { wait_for_stream(stream); });
}

int aclrtSynchronizeEvent(Handle event) {
  return wait_unless(is_unreached(event), [=] { wait_for_event(event); });
}

int aclrtSynchronizeDevice() { return wait_unless(is_any_held(), wait_for_device); }
int aclrtSynchronizeStreamWithTimeout(Handle stream) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeDeviceWithTimeout() { return aclrtSynchronizeDevice(); }

int aclmdlRICaptureBegin(Handle stream) {
  const std::scoped_lock lock(schedule().mutex);
  schedule().capturing = new Graph;
  return checked([=] { begin_capture(stream); });
}

int aclmdlRICaptureGetInfo(Handle stream, int* is_capturing, Graph** graph) {
  const std::scoped_lock lock(schedule().mutex);
  *is_capturing = static_cast<int>(schedule().capturing != nullptr && capture_of(stream) != nullptr);
  return *is_capturing != 0 && graph != nullptr ? give(graph, schedule().capturing) : 0;
}

int aclmdlRICaptureEnd(Handle stream, Graph** graph) {
  const std::scoped_lock lock(schedule().mutex);
  *graph = std::exchange(schedule().capturing, nullptr);
  return checked([=] { (*graph)->tape = end_capture(stream); });
}

int aclmdlRICaptureTaskGrpBegin(Handle stream) {
  return checked([=] { begin_capture(stream); });
}

int aclmdlRICaptureTaskGrpEnd(Handle stream, TaskGroup** group) {
  const std::scoped_lock lock(schedule().mutex);
  return checked([=] { *group = new TaskGroup{end_capture(stream), schedule().capturing}; });
}

int aclmdlRICaptureTaskUpdateBegin(Handle stream, const TaskGroup* group) {
  return checked([=] {
    if (!precedes(group->graph->last_replay, stream))
      throw Misuse("an update might reach the graph's last replay, which nothing has waited for");
    begin_capture(stream, has_fault("update") ? std::make_shared<std::vector<Task>>() : group->tape);
  });
}

int aclmdlRICaptureTaskUpdateEnd(Handle stream) {
  return checked([=] { end_capture(stream); });
}

int aclrtValueWait(const void* flag) {
  const std::scoped_lock lock(schedule().mutex);
  return checked([=] {
    if (schedule().capturing == nullptr) throw Misuse("only a graph waits for a flag here");
    schedule().capturing->flags.push_back(flag);
  });
}

// Only a graph clears a flag, which `advance` does for it.
int aclrtValueWrite(const void* flag, uint64_t value) {
  const std::scoped_lock lock(schedule().mutex);
  if (value != 0) schedule().set_flags.insert(flag);
  return checked([] {
    for (auto& [stream, backlog] : schedule().backlogs) advance(backlog);
  });
}

int aclmdlRIExecuteAsync(Graph* graph, Handle stream) {
  const auto run = [=] {
    replay(graph->tape, stream);
    graph->last_replay = mark(stream);
  };
  log({"graph", "queued"});
  return enqueue(stream, {run, graph->flags});
}

}  // extern "C"
}  // namespace stand_in::ascend
