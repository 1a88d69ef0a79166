#pragma once

#include <functional>
#include <set>

#include "base/interface.h"
#include "base/text.h"

namespace onefold {

// Sends notes and warnings to `write` while it lives. The sink that was there before still gets them.
class LogSink : NonCopyable {
 public:
  explicit LogSink(std::function<void(const std::string&)> write, bool keeps_details = false);
  ~LogSink();

  // A detail goes no further than the first sink that keeps details.
  static void broadcast(const std::string& line, bool is_detail = false);
  // True once for each topic, for as long as the outermost sink lives.
  static bool is_new(const std::string& topic);

 private:
  std::function<void(const std::string&)> write_;
  bool keeps_details_;
  LogSink* outer_;
  std::set<std::string> topics_;
};

template <typename... Args>
void note(fmt::format_string<const Args&...> pattern, const Args&... args) {
  LogSink::broadcast(formatted(pattern, args...));
}

// For a run's log. A command that has none shows it.
template <typename... Args>
void detail(fmt::format_string<const Args&...> pattern, const Args&... args) {
  LogSink::broadcast(formatted(pattern, args...), /*is_detail=*/true);
}

template <typename... Args>
void warn(fmt::format_string<const Args&...> pattern, const Args&... args) {
  LogSink::broadcast("warning: " + formatted(pattern, args...));
}

}  // namespace onefold
