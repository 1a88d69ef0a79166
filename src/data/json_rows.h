#pragma once

#include <functional>

#include "base/files.h"
#include "base/json.h"

namespace onefold {

constexpr int64_t kLargestRowBytes = int64_t{32} << 20U;

struct Row {
  Json value;
  std::string location;  // "train.jsonl line 212"
  std::string problem;   // why it could not be parsed, if so
  fs::path folder;       // of its file
};

// Returns whether more rows are wanted.
using TakeRow = std::function<bool(Row)>;

// The rows of a JSON array or of JSON Lines; the text decides which. It comes in parts, until an empty one.
// A row that does not parse is passed on with its problem.
void read_json_rows(const std::function<std::string()>& next_part, const std::string& source,
                    const TakeRow& take);

// One row, by the same rules: integers too long for 64 bits become strings, so that they keep every digit,
// NaN is null, and a comma may trail.
Row parse_json_row(std::string text, std::string location);

}  // namespace onefold
