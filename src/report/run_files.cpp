#include "report/run_files.h"

#include <fstream>

namespace onefold {

void for_each_line(const fs::path& path, const std::function<void(Json)>& use) {
  std::ifstream stream(path);
  for (std::string line; std::getline(stream, line);) {
    Json value = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (value.is_object()) use(std::move(value));
  }
}

Json start_of(const Json& metrics) {
  Json start;
  for (const auto& [name, value] : metrics.items()) {
    if (name.starts_with(kStartPrefix)) start[name.substr(kStartPrefix.size())] = value;
  }
  if (!start.is_null()) start["step"] = 0;
  return start;
}

}  // namespace onefold
