#include "trace.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace stand_in {

std::string setting(const char* name, const char* usual) {
  const char* value = std::getenv(name);
  return value == nullptr ? usual : value;
}

int64_t setting(const char* name, int64_t usual) {
  const std::string value = setting(name);
  return value.empty() ? usual : std::stoll(value);
}

bool has_fault(const std::string& fault) {
  return ("," + setting("STAND_IN_FAULTS") + ",").find("," + fault + ",") != std::string::npos;
}

void log(const Event& event) {
  static const int file = [] {
    if (setting("STAND_IN_TRACE").empty()) return -1;
    const std::string path =
        setting("STAND_IN_FOLDER") + "/trace." + setting("RANK", "0") + "." + std::to_string(getpid());
    return open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  }();
  if (file < 0) return;
  // Unbuffered, so that threads need no lock and a crash loses nothing.
  const std::string line =
      event.kind + '\t' + event.name + '\t' + std::to_string(event.bytes) + '\t' + event.detail + '\n';
  if (write(file, line.data(), line.size()) < 0) std::perror("stand-in: trace");
}

void report(const Misuse& misuse) {
  std::fputs((std::string("stand-in: ") + misuse.what() + '\n').c_str(), stderr);
}

}  // namespace stand_in
