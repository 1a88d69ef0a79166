#include "base/log.h"

#include <utility>

namespace onefold {
namespace {

LogSink* innermost_sink = nullptr;

}  // namespace

LogSink::LogSink(std::function<void(const std::string&)> write)
    : write_(std::move(write)), outer_(std::exchange(innermost_sink, this)) {}

LogSink::~LogSink() { innermost_sink = outer_; }

void LogSink::broadcast(const std::string& line) {
  for (const LogSink* sink = innermost_sink; sink != nullptr; sink = sink->outer_) sink->write_(line);
}

}  // namespace onefold
