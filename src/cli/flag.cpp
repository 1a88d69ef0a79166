#include "cli/flag.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "cli/option.h"

namespace onefold {
namespace {

std::optional<double> number_in(const std::string& text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

}  // namespace

bool Flag::is_one_of(std::string_view names) const {
  return std::ranges::any_of(split_words(names), [&](const std::string& known) {
    return known.ends_with('-') ? name.starts_with(known) : name == known;
  });
}

std::string Flag::value() const { return values.empty() ? "true" : joined(values, " "); }

bool Flag::is_on() const {
  const std::optional<bool> on = parse_switch(value());
  if (!on) refuse("--{} {} is not allowed; use true or false", name, value());
  return *on;
}

std::optional<double> Flag::number() const { return number_in(value()); }

void Flag::check_is_one_of(std::string_view allowed, std::string_view remedy) const {
  for (const std::string& word : split_words(allowed)) {
    if (lowercased(value()) == word || (number() && number() == number_in(word))) return;
  }
  refuse("--{} {} would change the job, and is not supported; {}", name, value(), remedy);
}

const Flag* last_named(const std::vector<Flag>& flags, std::string_view name) {
  const auto found = std::ranges::find(flags.rbegin(), flags.rend(), name, &Flag::name);
  return found == flags.rend() ? nullptr : &*found;
}

}  // namespace onefold
