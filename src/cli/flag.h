#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace onefold {

// An option as it was typed, with `-` for `_` in its name.
struct Flag {
  // `names` are divided by spaces, and one that ends in - is a prefix.
  bool is_one_of(std::string_view names) const;
  // "true" for a bare switch.
  std::string value() const;
  // Refuses a value that is neither true nor false.
  bool is_on() const;
  std::optional<double> number() const;
  // Refuses any other value than these, which are divided by spaces.
  void check_is_one_of(std::string_view allowed, std::string_view remedy) const;

  std::string name;
  std::vector<std::string> values;
};

// Null if there is none.
const Flag* last_named(const std::vector<Flag>& flags, std::string_view name);

}  // namespace onefold
