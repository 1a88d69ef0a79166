// The trace of what a process asks of its device. trace.py reads it, and lists the kinds of event.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace stand_in {

struct Event {
  std::string kind;
  std::string name;
  int64_t bytes = 0;
  std::string detail;
};

// Appends to $STAND_IN_FOLDER/trace.RANK.PID, if $STAND_IN_TRACE is set.
void log(const Event& event);

std::string setting(const char* name, const char* usual = "");
int64_t setting(const char* name, int64_t usual);

// Whether $STAND_IN_FAULTS, whose entries are apart by commas, has this one.
bool has_fault(const std::string& fault);

// What a card would answer with an error, a hang or corrupt values.
struct Misuse : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void report(const Misuse& misuse);

// The body of a vendor's function: 0, or `error` after the reason has been printed.
int status_of(int error, const auto& action) {
  try {
    action();
    return 0;
  } catch (const Misuse& misuse) {
    report(misuse);
    return error;
  }
}

}  // namespace stand_in
