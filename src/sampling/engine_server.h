#pragma once

#include "sampling/engine_messages.h"
#include "sampling/publisher.h"

namespace onefold {

// What a sampling rank does for the whole job: it follows the trainer's orders between its engine's steps,
// and reports each answer as it ends. `model` is empty, or holds only a frozen base, until the first weights
// come. `in_lockstep` is as in SampleQueue::Limits.
void serve_engine(const World& job, const Roles& roles, const Decoder& model, Publisher& publisher,
                  const SamplingConfig& sampling, const SchedulerLimits& limits, bool in_lockstep,
                  const std::function<void()>& on_first_weights);

}  // namespace onefold
