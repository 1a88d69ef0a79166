#pragma once

#include "data/prompts.h"
#include "rollout/trajectory.h"

namespace onefold {

// What a reward is told of an answer or an episode, but for the data's "row".
Json sample_line(const Trajectory& trajectory, const Prompt& prompt);

// What `generate` and a run's rollouts/ folder hold for it: a line for each branch. Those of a run have the
// "row", the "advantage" and the "versions" too.
std::vector<Json> saved_lines(const Trajectory& trajectory, const Prompt& prompt, bool is_of_a_run);

// What an evaluation keeps of an answer: enough to read it, and to grade it again.
Json evaluation_line(const std::string& set, const Trajectory& trajectory, const Prompt& prompt);

}  // namespace onefold
