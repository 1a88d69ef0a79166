#pragma once

#include "base/json.h"
#include "base/log.h"

namespace onefold {

// What `plan` has found out, beside the layout and the memory of a device.
struct Findings {
  void add_line(std::string_view title, const std::string& line) {
    text += formatted("\n{:<9}{}", title, line);
  }
  void add_warning(const std::string& warning) {
    warn("{}", warning);
    json["warnings"].push_back(warning);
  }

  std::string text;
  Json json{{"warnings", Json::array()}};
  std::vector<std::string> unchecked;
  std::vector<std::string> problems;  // for which the job would be refused, or fail
};

}  // namespace onefold
