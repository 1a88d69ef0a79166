#pragma once

#include "checkpoint/checkpoint.h"
#include "data/prompts.h"
#include "rl/experience.h"

namespace onefold {

// A checkpoint in mid-round holds the round's samples, as far as training reads them, since the weights that
// sampled them are gone. docs/checkpoints.md describes the tensors.
std::vector<StateTensor> round_tensors(const std::vector<Experience>& experiences);
// `round` is the state's entry for it, in which format 2 has the samples themselves.
std::vector<Experience> saved_experiences(const Checkpoint& checkpoint, const Json& round);
// A checkpoint has only their marks.
void restore_images(std::vector<Experience>& experiences, const Records<Prompt>& prompts);

}  // namespace onefold
