#pragma once

#include <optional>
#include <vector>

#include "base/json.h"

namespace onefold {

struct Grade {
  double reward = 0;
  std::optional<std::string> answer;  // what was found in the response
};

std::vector<std::string> builtin_reward_names();

// An empty label scores 0. A list of labels scores as the best of them.
Grade grade(const std::string& reward_name, std::string_view response, const Json& label);

}  // namespace onefold
