#pragma once

#include <cstdint>

namespace onefold {

// Called wherever work gets done. A job of several ranks is ended when no rank's count rises any more.
void mark_progress();
int64_t progress_count();

}  // namespace onefold
