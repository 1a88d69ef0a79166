#pragma once

#include "cli/stack.h"

namespace onefold {

// In the order in which their tables are searched, and their jobs recognised.
std::span<const Stack* const> stacks();
// Null for a name that is in no table of this command.
const Entry* entry_for(const Flag& flag, std::string_view command);

// The flags of one config file or command line, on their way to our own. Names in no table pass through.
class Translation {
 public:
  Translation(std::string_view command, const std::vector<Flag>& given);

  // For a stack's combine(). Each is null if it was not given.
  bool is_of(std::string_view commands) const { return Flag{command_}.is_one_of(commands); }
  const Flag* theirs(std::string_view name) const { return last_named(typed_, name); }
  const Flag* ours(std::string_view name) const { return last_named(flags, name); }
  // Unless that option is given too, or already implied.
  void imply(const std::string& name, const std::string& value) { implied_.push_back({name, {value}}); }

  std::vector<Flag> flags;
  std::vector<Flag> ignored;
  std::vector<std::string> problems;

 private:
  void add(const Flag& flag);

  std::string command_;
  std::vector<Flag> typed_;
  std::vector<Flag> implied_;
};

// TRL and ms-swift have these under different names.
void mask_off_policy_answers(Translation& job, const Flag& threshold);
// Of a value such as sequence_mask.
std::pair<std::string, std::string> level_and_mode_of(const Flag& importance_sampling);

}  // namespace onefold
