#pragma once

#include "base/json.h"

namespace onefold {

struct Row {
  Json value;
  std::string location;  // "train.jsonl line 212"
  std::string problem;   // why it could not be parsed, if so
};

// The rows of a JSON array or of JSON Lines; the text decides which. A row that does not parse is kept, with
// its problem. Integers too long for 64 bits become strings, so that they keep every digit.
std::vector<Row> parse_json_rows(std::string_view text, const std::string& source);

}  // namespace onefold
