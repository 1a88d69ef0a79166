#pragma once

#include "data/json_rows.h"

namespace onefold {

// The rows that the specs name, one after another. A spec is a file or a folder of files, followed by
// "@[a:b]" for a slice and "#N" for the first N rows, repeating a smaller set.
std::vector<Row> read_rows(const std::vector<std::string>& specs);

// A spec without its slice and count.
fs::path path_of_spec(const std::string& spec);

enum class BadRows : uint8_t { kRefuse, kRefuseAndOfferSkip, kSkip };

// Calls `use` with each row and its index. A Refusal from it marks the row as bad, and gains the row's
// location.
void for_each_row(const std::vector<Row>& rows, BadRows policy,
                  const std::function<void(const Json&, int64_t)>& use);

// The row's keys, quoted, for a message.
std::string key_list(const Json& row);

}  // namespace onefold
