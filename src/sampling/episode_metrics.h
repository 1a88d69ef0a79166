#pragma once

#include "rollout/trajectory.h"

namespace onefold {

// The rollout/ metrics that only episodes have. None for single answers.
Json episode_metrics(const std::vector<AnswerGroup>& groups);

}  // namespace onefold
