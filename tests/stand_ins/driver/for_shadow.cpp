// What shadow.py calls.

#include "memory.h"
#include "streams.h"

namespace stand_in {
namespace {

// Computes the values of the op with that number. Not 0 if it failed.
int (*compute_op)(int64_t) = nullptr;

}  // namespace

extern "C" {

void stand_in_set_compute(int (*compute)(int64_t)) { compute_op = compute; }
void stand_in_set_has_values(bool wanted) { set_has_values(wanted); }
bool stand_in_has_values() { return has_values(); }
bool stand_in_is_capturing(Handle stream) { return capture_of(stream) != nullptr; }

char* stand_in_on_host(const void* address) {
  char* found = nullptr;
  status_of(1, [&] { found = on_host(address, 1); });
  return found;
}

void stand_in_log(Handle stream, const char* kind, const char* name, int64_t bytes, const char* detail) {
  submit(stream, {{kind, name, bytes, detail}});
}

void stand_in_log_done(const char* name, int64_t bytes, const char* detail) {
  log({"done", name, bytes, detail});
}

void stand_in_set_shadowed(Handle stream, bool shadowed) { set_shadowed(stream, shadowed); }

void stand_in_record_op(Handle stream, int64_t number) {
  submit(stream, {{}, [number] {
                    if (compute_op(number) != 0) throw Misuse("an op of the graph failed");
                  }});
}

}  // extern "C"
}  // namespace stand_in
