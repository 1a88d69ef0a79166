#pragma once

#include <set>

#include "base/json.h"

namespace onefold {

// What {{NAME}} and {{AUTHOR}} in a row stand for, in any letter case. Each is one text, or one for rows in
// Chinese and one for the others. An empty one leaves its placeholder.
struct Placeholders {
  void fill(Json& row) const;

  std::vector<std::string> name;
  std::vector<std::string> author;
};

// Those that it still has: "name" and "author".
std::set<std::string> placeholders_in(const Json& row);

}  // namespace onefold
