#include "base/log.h"

#include <utility>

namespace onefold {
namespace {

LogSink* innermost_sink = nullptr;

}  // namespace

LogSink::LogSink(std::function<void(const std::string&)> write, bool keeps_details)
    : write_(std::move(write)), keeps_details_(keeps_details), outer_(std::exchange(innermost_sink, this)) {}

LogSink::~LogSink() { innermost_sink = outer_; }

void LogSink::broadcast(const std::string& line, bool is_detail) {
  for (const LogSink* sink = innermost_sink; sink != nullptr; sink = sink->outer_) {
    sink->write_(line);
    if (is_detail && sink->keeps_details_) return;
  }
}

bool LogSink::is_new(const std::string& topic) {
  LogSink* sink = innermost_sink;
  while (sink != nullptr && sink->outer_ != nullptr) sink = sink->outer_;
  return sink == nullptr || sink->topics_.insert(topic).second;
}

}  // namespace onefold
