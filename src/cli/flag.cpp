#include "cli/flag.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>

#include "base/error.h"
#include "cli/option.h"

namespace onefold {
namespace {

std::optional<double> number_in(const std::string& text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

bool is_of_verl(const std::string& name) {
  return Flag{name}.is_one_of(
      "actor-rollout-ref. algorithm. critic. custom-reward-function. data. global-profiler. ray-kwargs. "
      "reward. reward-model. trainer.");
}

// Hydra's lists are [a,b], and its texts may be quoted.
std::vector<std::string> hydra_values(const std::string& text) {
  const bool is_list = text.starts_with('[') && text.ends_with(']');
  std::vector<std::string> values;
  std::istringstream items(is_list ? text.substr(1, text.size() - 2) : text);
  for (std::string item; std::getline(items, item, is_list ? ',' : '\0');) {
    const std::string_view bare = trimmed(item);
    const bool is_quoted =
        bare.size() > 1 && bare.front() == bare.back() && (bare[0] == '"' || bare[0] == '\'');
    values.emplace_back(is_quoted ? bare.substr(1, bare.size() - 2) : bare);
  }
  return values.empty() ? std::vector<std::string>{"None"} : values;
}

Flag flag_of(const std::string& given_name, std::vector<std::string> values) {
  const std::string name = replaced(given_name, "_", "-");
  if (!is_of_verl(name)) return {name, std::move(values)};
  return {lowercased(replaced(name, "actor-rollout-ref.", "")),
          values.size() == 1 ? hydra_values(values[0]) : values};
}

void add_flags(const std::string& name, const Json& value, std::vector<Flag>& flags) {
  if (value.is_object() && is_of_verl(replaced(name, "_", "-") + ".")) {
    for (const auto& [key, inner] : value.items()) add_flags(formatted("{}.{}", name, key), inner, flags);
    return;
  }
  std::vector<std::string> values;
  for (const Json& item : value.is_object() ? Json::array({value}) : value)
    values.push_back(to_plain_text(item));
  flags.push_back(flag_of(name, std::move(values)));
}

}  // namespace

std::vector<Flag> split_flags(const std::vector<std::string>& arguments) {
  std::vector<Flag> flags;
  for (const std::string& argument : arguments) {
    const bool has_dashes = argument.starts_with("--");
    const size_t start = has_dashes ? 2 : std::min(argument.find_first_not_of('+'), argument.size());
    const size_t equals = std::max(start, std::min(argument.find('='), argument.size()));
    const std::string name = argument.substr(start, equals - start);
    const bool has_value = equals < argument.size();
    if (argument == "-h") {
      flags.push_back({"help"});
    } else if (has_dashes ||
               (has_value && is_of_verl(replaced(name, "_", "-")) && name.find_first_of(" /") == kNowhere)) {
      flags.push_back(
          flag_of(name, has_value ? std::vector{argument.substr(equals + 1)} : std::vector<std::string>()));
    } else if (flags.empty()) {
      refuse(R"("{}" belongs to no option; options start with --, and --help lists them)", argument);
    } else {
      flags.back().values.push_back(argument);
    }
  }
  return flags;
}

std::vector<Flag> flags_of(const Json& config) {
  std::vector<Flag> flags;
  for (const auto& [name, value] : config.items()) add_flags(lowercased(name), value, flags);
  return flags;
}

std::string Flag::spelled() const {
  return name.find('.') == kNowhere ? "--" + name : replaced(name, "-", "_");
}

int64_t Flag::count(int64_t most) const {
  const double count = number().value_or(0);
  if (count < 1 || count > static_cast<double>(most) || count != std::floor(count))
    refuse("{} {} is not allowed; give a whole number from 1 to {}", spelled(), value(), most);
  return static_cast<int64_t>(count);
}

bool Flag::is_one_of(std::string_view names) const {
  return std::ranges::any_of(split_words(names), [&](const std::string& known) {
    return known.ends_with('-') || known.ends_with('.') ? name.starts_with(known) : name == known;
  });
}

std::string Flag::value() const { return values.empty() ? "true" : joined(values, " "); }

bool Flag::is_on() const {
  const std::optional<bool> on = parse_switch(value());
  if (!on) refuse("{} {} is not allowed; use true or false", spelled(), value());
  return *on;
}

std::optional<double> Flag::number() const { return number_in(value()); }

void Flag::check_is_one_of(std::string_view allowed, std::string_view remedy) const {
  for (const std::string& word : split_words(allowed)) {
    if (lowercased(value()) == word || (number() && number() == number_in(word))) return;
  }
  refuse("{} {} would change the job, and is not supported; {}", spelled(), value(), remedy);
}

const Flag* last_named(const std::vector<Flag>& flags, std::string_view name) {
  const auto found = std::ranges::find(flags.rbegin(), flags.rend(), name, &Flag::name);
  return found == flags.rend() ? nullptr : &*found;
}

}  // namespace onefold
