#include "base/stop_signal.h"

#include <unistd.h>

#include <atomic>
#include <string_view>
#include <tuple>

#include "base/progress.h"

namespace onefold {
namespace {

std::atomic<int> received = 0;
std::atomic<int> requested = 0;
std::atomic<bool> only_recording = false;
std::atomic<bool> deferred = false;

void on_signal(int number) {
  const int earlier = received.exchange(number);
  if (earlier == SIGINT && number == SIGINT) _exit(128 + SIGINT);
  if (only_recording) return;
  requested = number;
  constexpr std::string_view kNotice = "\nstopping; press Ctrl-C again to quit at once, without saving\n";
  if (number == SIGINT) std::ignore = write(STDERR_FILENO, kNotice.data(), kNotice.size());
}

}  // namespace

StopSignalScope::StopSignalScope() {
  requested = 0;
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, &outer_interrupt_);
  sigaction(SIGTERM, &action, &outer_terminate_);
}

StopSignalScope::~StopSignalScope() {
  sigaction(SIGINT, &outer_interrupt_, nullptr);
  sigaction(SIGTERM, &outer_terminate_, nullptr);
  received = 0;
  requested = 0;
  only_recording = false;
}

void only_record_signals() { only_recording = true; }

int received_signal() { return received; }

void request_stop(int signal) { requested = signal; }

int requested_stop() { return requested; }

// Every long loop passes here.
void throw_if_stop_requested() {
  mark_progress();
  if (requested != 0 && !deferred) throw Interrupted(requested);
}

DeferredStop::DeferredStop(bool defer) : was_deferred_(deferred.exchange(deferred || defer)) {}

DeferredStop::~DeferredStop() { deferred = was_deferred_; }

}  // namespace onefold
