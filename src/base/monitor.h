#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>

namespace onefold {

// State that several threads share. One thread's error reaches whoever waits for it.
template <typename State>
class Monitor {
 public:
  // Returns change(state).
  auto update(const auto& change) {
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
    return change(state_);
  }

  // Returns use(state) once is_ready(state), which is also asked now and then while nothing changes. The
  // deadline is the job's watchdog.
  auto wait(const auto& is_ready, const auto& use) {
    std::unique_lock lock(mutex_);
    while (!error_ && !is_ready(state_)) changed_.wait_for(lock, std::chrono::milliseconds(100));
    if (error_) std::rethrow_exception(error_);
    return use(state_);
  }

  // The same, but after `patience` it goes on, ready or not.
  auto wait_for(std::chrono::milliseconds patience, const auto& is_ready, const auto& use) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, patience, [&] { return error_ || is_ready(state_); });
    if (error_) std::rethrow_exception(error_);
    return use(state_);
  }

  void fail(const std::exception_ptr& error) {
    update([&](State& /*state*/) {
      if (!error_) error_ = error;
    });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  State state_;
  std::exception_ptr error_;
};

}  // namespace onefold
