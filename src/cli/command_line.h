#pragma once

#include <set>

#include "cli/foreign_options.h"

namespace onefold {

// What a command was given, once it is parsed. Keys are the options' names, with underscores.
struct CommandLine {
  bool was_given(const std::string& name) const { return given.contains(name); }
  // With what the job has chosen for options that were left open. Keys that are no option here are ignored.
  CommandLine with(const Json& chosen) const;
  // Refuses a change to an option that is fixed for a run, and notes any other.
  void compare_with_saved(const Json& saved) const;

  std::string command;
  std::vector<std::string> operands;
  Json values = Json::object();
  std::set<std::string> given;  // by name
  // By key.
  std::set<std::string> fixed_for_a_run;
  std::set<std::string> per_host;
  std::set<std::string> with_credentials;
  ForeignOptions foreign;
};

constexpr const char* kConfigVersionKey = "config_version";
constexpr int kConfigVersion = 1;
// Of how rows are read, and of what a pasted job leaves open.
constexpr int kRulesVersion = 3;

}  // namespace onefold
