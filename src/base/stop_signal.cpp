#include "base/stop_signal.h"

#include <unistd.h>

#include <atomic>
#include <string_view>
#include <tuple>

namespace onefold {
namespace {

std::atomic<int> received_signal = 0;

void on_signal(int number) {
  const int earlier = received_signal.exchange(number);
  if (earlier == SIGINT && number == SIGINT) _exit(128 + SIGINT);
  constexpr std::string_view kNotice = "\nstopping; press Ctrl-C again to quit at once, without saving\n";
  if (number == SIGINT) std::ignore = write(STDERR_FILENO, kNotice.data(), kNotice.size());
}

}  // namespace

StopSignalScope::StopSignalScope() {
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, &outer_interrupt_);
  sigaction(SIGTERM, &action, &outer_terminate_);
}

StopSignalScope::~StopSignalScope() {
  sigaction(SIGINT, &outer_interrupt_, nullptr);
  sigaction(SIGTERM, &outer_terminate_, nullptr);
  received_signal = 0;
}

bool stop_requested() { return received_signal != 0; }

void throw_if_stop_requested() {
  if (stop_requested()) throw Interrupted(received_signal);
}

}  // namespace onefold
