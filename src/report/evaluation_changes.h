#pragma once

#include "base/json.h"

namespace onefold {

// What has changed between two evaluations of a run, from their saved answers. For each set:
//   set, first_step, last_step
//   prompts       how many both have
//   rewards       for the sum, and for each of several rewards: name, before, after, and the numbers of
//                 prompts whose mean was `gained` and `lost`
//   gained, lost  the prompts that changed most: prompt, label, thumbnails, and `before` and `after`, each
//                 with the `mean` and the answer that shows the change best
Json evaluation_changes(const fs::path& folder, int64_t first_step, int64_t last_step);

}  // namespace onefold
