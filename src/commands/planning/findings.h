#pragma once

#include "base/error.h"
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
  void noting_refusal(const std::function<void()>& check) {
    try {
      check();
    } catch (const Refusal& error) {
      problems.emplace_back(error.what());
    }
  }
  // Of FILE.py or FILE.py:NAME. It may be on the machine that will run the job.
  bool lacks_file_of(const std::string& source) {
    const std::string file = source.ends_with(".py") ? source : source.substr(0, source.rfind(':'));
    if (!file.ends_with(".py") || fs::exists(file)) return false;
    add_warning(formatted("{} does not exist here, so it is not checked", file));
    unchecked.push_back(source + ", which does not exist here");
    return true;
  }

  std::string text;
  Json json{{"warnings", Json::array()}};
  std::vector<std::string> unchecked;
  std::vector<std::string> problems;  // for which the job would be refused, or fail
};

}  // namespace onefold
