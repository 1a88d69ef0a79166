#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace onefold {

// An option as it was typed, with `-` for `_` in its name.
struct Flag {
  // `names` are divided by spaces, and one that ends in - or . is a prefix.
  bool is_one_of(std::string_view names) const;
  // As --name or, for one of verl's, a.b_c.
  std::string spelled() const;
  // "true" for a bare switch.
  std::string value() const;
  // Refuses a value that is neither true nor false.
  bool is_on() const;
  std::optional<double> number() const;
  // Refuses any other value than a whole number from 1 on.
  int64_t count(int64_t most = 1'000'000) const;
  // Refuses any other value than these, which are divided by spaces.
  void check_is_one_of(std::string_view allowed, std::string_view remedy) const;

  std::string name;
  std::vector<std::string> values;
};

// Null if there is none.
const Flag* last_named(const std::vector<Flag>& flags, std::string_view name);

// A flag's values run up to the next flag. "--name=value" takes a value that looks like a flag. Hydra's
// a.b=value is a flag too, if it is of one of verl's sections.
std::vector<Flag> split_flags(const std::vector<std::string>& arguments);
// A config file's. A value that is null gives a flag with none, and verl's sections are flattened.
std::vector<Flag> flags_of(const Json& config);

}  // namespace onefold
