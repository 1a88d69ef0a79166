#pragma once

#include "base/json.h"
#include "cli/flag.h"

namespace onefold {

// What a pasted job means by the options that it leaves out, where its own stack and Onefold differ.
struct StackDefaults {
  std::string stack;  // empty for a job of our own
  std::vector<Flag> flags;
  std::vector<Flag> overrides;  // of options that were given, but that their stack ignores
  std::string question;         // for a job whose stack cannot be told, though the defaults differ
  bool is_swift_sft = false;
};

// `is_sft` is of any job on a data set, in steps. `typed` has the names as they were typed, and `values` the
// options as they stand.
StackDefaults stack_defaults(bool is_sft, const std::vector<Flag>& typed, const Json& values);

}  // namespace onefold
