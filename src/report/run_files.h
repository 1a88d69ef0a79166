#pragma once

#include "base/json.h"
#include "base/text.h"

namespace onefold {

// In step 1's metrics, before the names of the starting model's evaluation.
constexpr std::string_view kStartPrefix = "start/";

// Within a run's folder.
inline fs::path rollouts_file(int64_t round) { return formatted("rollouts/round-{:06}.jsonl", round); }
inline fs::path evaluation_file(int64_t step) { return formatted("evaluations/step-{:06}.jsonl", step); }

// Passes over a line that is still being written.
void for_each_line(const fs::path& path, const std::function<void(Json)>& use);
// The starting model's evaluation, as the metrics of a step 0. Null if these have none.
Json start_of(const Json& metrics);

}  // namespace onefold
