#pragma once

#include "cli/flag.h"

namespace onefold {

// Other stacks' names for losses, teachers and references, as our own. One name means different things to
// different commands, such as --beta. Other flags pass through, and those with no meaning here are set aside.
std::vector<Flag> translate_objectives(std::string_view command, std::vector<Flag> flags,
                                       std::vector<Flag>& meaningless);

}  // namespace onefold
