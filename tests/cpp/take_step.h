#pragma once

#include "train/trainer.h"

namespace onefold::testing {

inline StepResult take_step(Trainer& trainer, Samples samples, Objective& objective, double lr,
                            RandomKey dropout_key = {}) {
  trainer.accumulate(trainer.own_passes(samples), objective, dropout_key, /*is_last=*/true);
  return trainer.apply(lr);
}

}  // namespace onefold::testing
