#pragma once

#include <optional>
#include <vector>

#include "base/json.h"

namespace onefold {

struct Grade {
  double reward = 0;
  std::optional<std::string> answer;  // what was found in the response
  // Labels that only Math-Verify can compare with the answer. If one is equal, the reward is 1.
  std::vector<std::string> open_labels;
};

std::vector<std::string> builtin_reward_names();
// Whether a reward of this name is a built-in one that scores answers between right and wrong.
bool gives_partial_credit(const std::string& name);

// The label, written as this reward looks for an answer.
std::string right_response(const std::string& reward_name, const std::string& label);

// An empty label scores 0. A list of labels scores as the best of them.
Grade grade(const std::string& reward_name, std::string_view response, const Json& label);

}  // namespace onefold
