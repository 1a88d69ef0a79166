#pragma once

#include <csignal>
#include <stdexcept>

namespace onefold {

struct Interrupted : std::runtime_error {
  explicit Interrupted(int number) : std::runtime_error("stopped by a signal"), signal(number) {}
  int signal;
};

// While it lives, SIGINT and SIGTERM ask the job to stop where it safely can. A second SIGINT ends it at
// once.
class StopSignalScope {
 public:
  StopSignalScope();
  ~StopSignalScope();
  StopSignalScope(const StopSignalScope&) = delete;
  StopSignalScope& operator=(const StopSignalScope&) = delete;

 private:
  struct sigaction outer_interrupt_{};
  struct sigaction outer_terminate_{};
};

bool stop_requested();
void throw_if_stop_requested();

}  // namespace onefold
