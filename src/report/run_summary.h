#pragma once

#include "base/json.h"

namespace onefold {

// What a run's report shows, from its folder, which may be in use:
//   step      the last that was recorded, and `last`, each metric's latest value
//   concerns  name, text, first_step, last_step and is_present, for each
//   series    by metric, [step, value] pairs, of which a long run's are means over several steps
//   seconds   by what they were spent on
//   samples   the `best` and the `worst` that were saved of the last `round`
//   changes   see evaluation_changes()
Json summarize_run(const fs::path& folder, const Json& options, bool has_ended);

}  // namespace onefold
