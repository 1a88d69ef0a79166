#include "cli/option.h"

#include <charconv>
#include <cmath>

#include "base/error.h"

namespace onefold {
namespace {

template <typename Field>
struct Traits {
  using Scalar = Field;
};
template <typename T>
struct Traits<std::optional<T>> {
  using Scalar = T;
};
template <typename T>
struct Traits<std::vector<T>> {
  using Scalar = T;
};

template <typename Pointer>
using ScalarOf = Traits<std::remove_pointer_t<Pointer>>::Scalar;
template <typename Pointer>
constexpr bool kIsList = std::is_same_v<Pointer, std::vector<ScalarOf<Pointer>>*>;
template <typename Pointer>
constexpr bool kIsOptional = std::is_same_v<Pointer, std::optional<ScalarOf<Pointer>>*>;

std::string without_plus_and_underscores(std::string_view number) {
  return replaced(number.substr(number.starts_with('+') ? 1 : 0), "_", "");
}

template <typename Number>
bool parse_finite(const std::string& digits, Number& value) {
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return error == std::errc() && end == digits.data() + digits.size() &&
         std::isfinite(static_cast<double>(value));
}

}  // namespace

std::optional<bool> parse_switch(const std::string& text) {
  const std::string word = lowercased(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

Option::Option(std::string name, Field field, std::string help, std::string section)
    : names_{std::move(name)}, field_(field), help_(std::move(help)), section_(std::move(section)) {
  if (std::holds_alternative<bool*>(field) || std::holds_alternative<std::optional<bool>*>(field))
    bare_value_ = "true";
}

Option& Option::alias(const std::string& name) {
  names_.push_back(name);
  return *this;
}

Option& Option::checked(std::function<bool(const Json&)> passes, std::string remedy) {
  checks_.push_back({std::move(passes), std::move(remedy)});
  return *this;
}

Option& Option::at_least(double bound) {
  return checked([=](const Json& value) { return value >= bound; },
                 formatted("it must be at least {}", bound));
}

Option& Option::above(double bound) {
  return checked([=](const Json& value) { return value > bound; }, formatted("it must be above {}", bound));
}

Option& Option::at_most(double bound) {
  return checked([=](const Json& value) { return value <= bound; },
                 formatted("it must be at most {}", bound));
}

Option& Option::below(double bound) {
  return checked([=](const Json& value) { return value < bound; }, formatted("it must be below {}", bound));
}

Option& Option::one_of(const std::vector<std::string>& choices) {
  choices_ = choices;
  return checked([=](const Json& value) { return std::ranges::count(choices, value.get<std::string>()) > 0; },
                 "use one of " + joined(choices, ", "));
}

Option& Option::only_default(const std::string& reason) {
  return checked([only = value()](const Json& value) { return value == only; }, reason);
}

template <typename T>
T Option::convert(const std::string& text) const {
  T value{};
  if constexpr (std::is_same_v<T, bool>) {
    const std::optional<bool> on = parse_switch(text);
    if (!on) refuse("--{} {} is not allowed; use true or false", name(), text);
    value = *on;
  } else if constexpr (std::is_arithmetic_v<T>) {
    std::string digits = without_plus_and_underscores(trimmed(text));
    if (const auto on = parse_switch(text); on && bare_value_) digits = *on ? *bare_value_ : "0";
    if (!parse_finite(digits, value)) {
      refuse("--{} {} is not allowed; give a {}number", name(), text, std::is_integral_v<T> ? "whole " : "");
    }
  } else if constexpr (std::is_same_v<T, Json>) {
    value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!value.is_object())
      refuse(R"(--{} {} is not allowed; give a JSON object, such as '{{"key": true}}')", name(), text);
  } else {
    value = is_path_ ? with_home_expanded(text) : text;
  }
  for (const Check& check : checks_) {
    if (!check.passes(value)) refuse("--{} {} is not allowed; {}", name(), text, check.remedy);
  }
  return value;
}

void Option::set(const std::vector<std::string>& texts) {
  if (texts.empty() && !bare_value_) refuse("--{0} needs a value; write --{0} {1}", name(), placeholder());
  if (texts.size() > 1 && !takes_a_list()) {
    refuse(R"(--{} takes one value, and "{}" follows it; quote a value that has spaces)", name(),
           has_credentials_ || is_secret_ ? kHidden : texts[1]);
  }
  std::visit(
      [&]<typename Pointer>(Pointer field) {
        if constexpr (kIsList<Pointer>) {
          field->clear();
          for (const std::string& text : texts) field->push_back(convert<ScalarOf<Pointer>>(text));
        } else {
          *field = convert<ScalarOf<Pointer>>(texts.empty() ? bare_value_.value_or("") : texts.front());
        }
      },
      field_);
}

void Option::clear() {
  std::visit([](auto* field) { *field = std::remove_pointer_t<decltype(field)>(); }, field_);
}

Json Option::value() const {
  Json value = std::visit(
      []<typename Pointer>(Pointer field) {
        if constexpr (kIsOptional<Pointer>) {
          return *field ? Json(**field) : Json();
        } else {
          return Json(*field);
        }
      },
      field_);
  if (is_path_) {
    for (Json& spec : value) spec = with_absolute_path(spec);  // a string iterates as itself
  }
  if (has_credentials_ && value.is_string()) value = without_credentials(value);
  if (is_secret_ && value.is_string()) value = "";
  if (is_secret_ && value.is_array()) {
    for (Json& item : value) item = item.get<std::string>().substr(0, item.get<std::string>().find('='));
  }
  return value;
}

bool Option::takes_a_list() const {
  return std::visit([]<typename Pointer>(Pointer) { return kIsList<Pointer>; }, field_);
}

std::string Option::placeholder() const {
  const auto of_type = []<typename Pointer>(Pointer) {
    using T = ScalarOf<Pointer>;
    if (std::is_same_v<T, bool>) return "[true|false]";
    if (std::is_arithmetic_v<T>) return std::is_integral_v<T> ? "N" : "X";
    return std::is_same_v<T, Json> ? "JSON" : "TEXT";
  };
  const std::string one = is_path_ ? "PATH" : std::visit(of_type, field_);
  return (choices_.empty() ? one : joined(choices_, "|")) + (takes_a_list() ? "..." : "");
}

std::string Option::help() const {
  if (required_) return help_ + " (required)";
  const Json fallback = value();
  if (fallback.empty() || fallback == false || to_plain_text(fallback).empty()) return help_;
  return formatted("{} (default: {})", help_, to_plain_text(fallback.is_array() ? fallback[0] : fallback));
}

std::string with_home_expanded(const std::string& path) {
  const char* home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

std::string with_absolute_path(const std::string& spec) {
  for (size_t end = spec.size(); end != 0 && end != std::string::npos;
       end = spec.find_last_of("#@:", end - 1)) {
    std::error_code ignored;
    if (fs::exists(spec.substr(0, end), ignored))
      return fs::absolute(spec.substr(0, end)).lexically_normal().string() + spec.substr(end);
  }
  return spec;
}

}  // namespace onefold
