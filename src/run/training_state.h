#pragma once

#include "checkpoint/checkpoint.h"
#include "train/optimizer.h"

namespace onefold {

// The folder within a checkpoint that holds the model's config and tokenizer.
constexpr const char* kCheckpointModelFolder = "model";

// This rank's master weights and, if asked for, their moments.
std::vector<StateTensor> state_tensors(const Optimizer& optimizer, bool with_moments);
// With these, the checkpoint of a full training holds the whole decoder.
std::vector<StateTensor> buffer_tensors(const Parameters& parameters);
void restore_buffers(const Checkpoint& checkpoint, const Parameters& parameters);

// Refuses a checkpoint of another model. Valid while `checkpoint` lives.
WeightSource saved_weights(const Checkpoint& checkpoint, const Parameters& parameters, ParameterKind kind);
// False if the checkpoint has no moments.
bool restore_moments(const Checkpoint& checkpoint, const Optimizer& optimizer);

}  // namespace onefold
