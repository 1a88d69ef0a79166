#pragma once

#include "base/json.h"
#include "data/record_file.h"

namespace onefold {

// The records under `key` in the cache's folder, which `fill` writes if they are not there. The key holds all
// that they depend on, the build included, so no other release reads the file. Files that have not been used
// for 30 days are deleted. `is_current` checks what no key can know beforehand.
std::shared_ptr<const RecordFile> cached_records(
    const fs::path& folder, const Json& key, const std::function<void(RecordWriter&)>& fill,
    const std::function<bool(const std::shared_ptr<const RecordFile>&)>& is_current = {});

std::shared_ptr<const RecordFile> uncached_records(const std::function<void(RecordWriter&)>& fill);

}  // namespace onefold
