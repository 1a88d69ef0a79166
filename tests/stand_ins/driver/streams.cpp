#include "streams.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "memory.h"

namespace stand_in {
namespace {

// For each stream, how many of its pinned copies are known to be done.
using Clock = std::map<Handle, int64_t>;

struct Capture {
  Tape tape;
  Handle origin = nullptr;
  std::shared_ptr<Capture> outer;
  bool spoiled = false;
  Handle number = new_handle();
};

// Of a stream now, or of an event when it was recorded.
struct Position {
  Clock clock;
  std::weak_ptr<Capture> capture;
  bool shadowed = false;
};

struct PinnedCopy {
  Handle stream;
  int64_t number;
  std::function<void()> finish;
};

struct Queues {
  std::recursive_mutex mutex;
  std::map<Handle, Position> positions;
  std::vector<std::shared_ptr<Capture>> captures;
  std::vector<PinnedCopy> in_flight;
};

Queues& queues() {
  static auto* const instance = new Queues;
  return *instance;
}

// A replay's copies belong to the stream that it runs on, not to the one that captured them.
thread_local Handle running_on = nullptr;

std::string name_of(Handle handle) { return std::to_string(reinterpret_cast<uintptr_t>(handle)); }

void run(const Task& task) {
  if (!task.event.kind.empty()) log(task.event);
  if (task.work) task.work();
}

void run_all(const Tape& tape) {
  for (const Task& task : *tape) run(task);
}

[[noreturn]] void spoil_captures(const std::string& what) {
  const std::scoped_lock lock(queues().mutex);
  for (const auto& capture : queues().captures) capture->spoiled = true;
  throw Misuse(what + " inside a capture");
}

void finish_later(std::function<void()> finish) {
  const std::scoped_lock lock(queues().mutex);
  const int64_t number = ++queues().positions[running_on].clock[running_on];
  queues().in_flight.push_back({running_on, number, std::move(finish)});
}

void finish_up_to(Handle handle) {
  const std::scoped_lock lock(queues().mutex);
  Clock& clock = queues().positions[handle].clock;
  std::vector<PinnedCopy> done;
  std::erase_if(queues().in_flight, [&](PinnedCopy& pending) {
    if (pending.number > clock[pending.stream]) return false;
    done.push_back(std::move(pending));
    return true;
  });
  for (const PinnedCopy& pending : done) pending.finish();
}

void copy_to_pinned(char* to, const char* from, int64_t bytes) {
  finish_later([to, values = std::string(from, bytes)] {
    if (is_pinned(to)) std::ranges::copy(values, to);
  });
}

void copy_from_pinned(char* to, const char* from, int64_t bytes) {
  std::memcpy(to, from, bytes);
  finish_later([from, values = std::string(from, bytes)] {
    if (is_pinned(from) && values != std::string_view(from, values.size()))
      throw Misuse("pinned memory was changed while a copy from it might still have been running");
  });
}

}  // namespace

void* new_handle() {
  static std::atomic<uintptr_t> last = 0x10000;
  return reinterpret_cast<void*>(last += 16);
}

void submit(Handle stream, Task task) {
  if (const Tape tape = capture_of(stream)) {
    const std::scoped_lock lock(queues().mutex);
    tape->push_back(std::move(task));
    return;
  }
  running_on = stream;
  run(task);
}

void copy(Handle stream, void* to, const void* from, int64_t bytes) {
  const bool lands_there = is_on_device(to);
  const bool stays_there = lands_there && is_on_device(from);
  const bool pinned = is_pinned(lands_there ? from : to);
  Task task{{"copy", "on_device", bytes}};
  if (!stays_there) task.event = {"copy", lands_there ? "to_device" : "to_host", bytes, "pageable"};
  if (pinned) task.event.detail = "pinned";
  if (!stays_there && !pinned && capture_of(stream)) spoil_captures("a copy of unpinned memory");

  const bool shadowed = is_shadowed(stream);
  task.work = [=] {
    char* target = on_host(to, bytes);
    const char* source = on_host(from, bytes);
    if (!keeps_values(bytes) || (shadowed && lands_there)) return;
    if (shadowed && bytes <= 8) {
      std::memset(target, 0, bytes);  // a count that a kernel would have left; shadow.py mends the shapes
    } else if (pinned && !shadowed) {
      (lands_there ? copy_from_pinned : copy_to_pinned)(target, source, bytes);
    } else {
      std::memmove(target, source, bytes);
    }
  };
  submit(stream, std::move(task));
}

void fill(Handle stream, void* to, int value, int64_t bytes) {
  submit(stream, {{"fill", "memory", bytes}, [=, shadowed = is_shadowed(stream)] {
                    if (keeps_values(bytes) && !shadowed) std::memset(on_host(to, bytes), value, bytes);
                  }});
}

void set_shadowed(Handle stream, bool shadowed) {
  const std::scoped_lock lock(queues().mutex);
  queues().positions[stream].shadowed = shadowed;
}

bool is_shadowed(Handle stream) {
  const std::scoped_lock lock(queues().mutex);
  return queues().positions[stream].shadowed;
}

void record_event(Handle event, Handle stream) {
  const std::scoped_lock lock(queues().mutex);
  if (!capture_of(stream)) log({"record", "event", 0, name_of(event)});
  queues().positions[event] = queues().positions[stream];
}

void stream_waits(Handle stream, Handle event) {
  const std::scoped_lock lock(queues().mutex);
  Position& own = queues().positions[stream];
  const Position& other = queues().positions[event];
  for (const auto& [source, count] : other.clock) own.clock[source] = std::max(own.clock[source], count);
  if (own.capture.expired()) own.capture = other.capture;
}

void wait_for_stream(Handle stream) {
  if (is_any_capturing()) spoil_captures("a wait for a stream");
  log({"wait", "stream"});
  finish_up_to(stream);
}

void wait_for_event(Handle event) {
  if (is_any_capturing()) spoil_captures("a wait for an event");
  log({"wait", "event", 0, name_of(event)});
  finish_up_to(event);
}

void wait_for_device() {
  if (is_any_capturing()) spoil_captures("a wait for the device");
  log({"wait", "device"});
  const std::scoped_lock lock(queues().mutex);
  for (const PinnedCopy& pending : std::exchange(queues().in_flight, {})) pending.finish();
}

void query_event(Handle event) {
  if (capture_of(event)) spoil_captures("a query of an event");
  finish_up_to(event);
}

void query_stream(Handle stream) {
  if (capture_of(stream)) spoil_captures("a query of a stream");
  finish_up_to(stream);
}

Mark mark(Handle stream) {
  const std::scoped_lock lock(queues().mutex);
  running_on = stream;
  finish_later([] {});
  return {stream, queues().in_flight.back().number};
}

bool precedes(const Mark& earlier, Handle stream) {
  const std::scoped_lock lock(queues().mutex);
  return queues().positions[stream].clock[earlier.stream] >= earlier.number ||
         std::ranges::none_of(queues().in_flight, [&](const PinnedCopy& pending) {
           return pending.stream == earlier.stream && pending.number == earlier.number;
         });
}

void begin_capture(Handle stream, Tape tape) {
  const std::scoped_lock lock(queues().mutex);
  const std::shared_ptr<Capture> outer = queues().positions[stream].capture.lock();
  if (!outer) log({"graph", tape ? "update" : "capture"});
  if (!tape) tape = std::make_shared<std::vector<Task>>();
  tape->clear();
  if (outer) outer->tape->push_back({{}, [tape] { run_all(tape); }});
  queues().captures.push_back(std::make_shared<Capture>(Capture{tape, stream, outer}));
  queues().positions[stream].capture = queues().captures.back();
}

Tape end_capture(Handle stream) {
  const std::scoped_lock lock(queues().mutex);
  const std::shared_ptr<Capture> capture = queues().positions[stream].capture.lock();
  if (!capture || capture->origin != stream) throw Misuse("no capture began on this stream");
  std::erase(queues().captures, capture);
  queues().positions[stream].capture = capture->outer;
  if (capture->spoiled || (has_fault("capture") && !capture->outer)) throw Misuse("the capture failed");
  return capture->tape;
}

Tape capture_of(Handle stream) {
  const std::scoped_lock lock(queues().mutex);
  const std::shared_ptr<Capture> capture = queues().positions[stream].capture.lock();
  return capture ? capture->tape : nullptr;
}

uintptr_t capture_number(Handle stream) {
  const std::scoped_lock lock(queues().mutex);
  const std::shared_ptr<Capture> capture = queues().positions[stream].capture.lock();
  return capture ? reinterpret_cast<uintptr_t>(capture->number) : 0;
}

bool is_any_capturing() {
  const std::scoped_lock lock(queues().mutex);
  return !queues().captures.empty();
}

void replay(const Tape& tape, Handle stream) {
  submit(stream, {{"graph", "replay"}, [tape] {
                    if (!has_fault("replay")) run_all(tape);
                    log({"graph", "done"});
                  }});
}

}  // namespace stand_in
