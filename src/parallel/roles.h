#pragma once

#include "parallel/layout.h"

namespace onefold {

// A job whose first ranks train, and whose other ranks sample.
struct Roles {
  bool trains(int64_t rank) const { return rank < trainer.ranks; }
  int64_t engines() const { return sampler.ranks / sampler.engine_ranks(); }
  int64_t first_rank_of(int64_t engine) const { return trainer.ranks + (engine * sampler.engine_ranks()); }

  Layout trainer;
  Layout sampler;
};

}  // namespace onefold
