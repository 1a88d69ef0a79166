#include "cli/command_line.h"

#include "base/error.h"
#include "base/log.h"

namespace onefold {

CommandLine CommandLine::with(const Json& chosen) const {
  CommandLine line = *this;
  for (const auto& [key, value] : chosen.items()) {
    if (values.contains(key)) line.values[key] = value;
  }
  return line;
}

void CommandLine::compare_with_saved(const Json& saved) const {
  for (const auto& [key, now] : values.items()) {
    const bool is_of_one_start =
        Flag{key}.is_one_of("resume overwrite exit_interval node_rank debug_rewards");
    if (!saved.contains(key) || is_of_one_start) continue;
    const Json then = with_credentials.contains(key) ? Json(without_credentials(saved[key])) : saved[key];
    if (then == now) continue;
    const std::string change =
        formatted("--{} was {} and is now {}", replaced(key, "_", "-"), to_text(then), to_text(now));
    if (fixed_for_a_run.contains(key))
      refuse("--resume: {}; restore it, or start a new run in another --output-dir", change);
    note("resuming with a change: {}", change);
  }
}

}  // namespace onefold
