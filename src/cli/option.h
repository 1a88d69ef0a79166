#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "base/json.h"

namespace onefold {

// One option: its name, the field that it fills, and the values that it accepts.
class Option {
 public:
  template <typename... Scalars>
  using FieldOf = std::variant<Scalars*..., std::optional<Scalars>*..., std::vector<Scalars>*..., Json*>;
  using Field = FieldOf<bool, int64_t, double, std::string>;

  Option(std::string name, Field field, std::string help, std::string section);

  Option& alias(const std::string& name);
  Option& required(bool is_required = true) { return with(required_, is_required); }
  Option& at_least(double bound);
  Option& above(double bound);
  Option& at_most(double bound);
  Option& below(double bound);
  Option& within(double least, double most) { return at_least(least).at_most(most); }
  Option& one_of(const std::vector<std::string>& choices);
  // Refuses any value but the default, with this reason.
  Option& only_default(const std::string& reason);
  // Given with no value, or as true, it takes this one; as false, 0.
  Option& when_bare(const std::string& value) { return with(bare_value_, value); }
  // The saved config names the file by its absolute path.
  Option& names_a_path() { return with(is_path_, true); }
  // It is a URL, and value() hides them.
  Option& may_hold_credentials() { return with(has_credentials_, true); }
  // value() hides it or, of a list of NAME=VALUE, gives the names.
  Option& is_secret() { return with(is_secret_, true); }
  // A resumed run must keep the value.
  Option& fixed_for_a_run() { return with(fixed_, true); }
  // It may differ between the hosts of one job, as a path may.
  Option& per_host() { return with(per_host_, true); }

  // Refuses a value that is of the wrong type or fails a check.
  void set(const std::vector<std::string>& texts);
  void clear();
  Json value() const;

  const std::string& name() const { return names_.front(); }
  const std::vector<std::string>& names() const { return names_; }
  const std::string& section() const { return section_; }
  std::string help() const;
  std::string placeholder() const;
  bool takes_a_list() const;
  bool is_switch() const { return std::holds_alternative<bool*>(field_); }
  bool has_credentials() const { return has_credentials_; }
  bool is_required() const { return required_; }
  bool is_fixed_for_a_run() const { return fixed_; }
  bool is_per_host() const { return per_host_ || is_path_; }

 private:
  struct Check {
    std::function<bool(const Json&)> passes;
    std::string remedy;
  };

  Option& with(auto& property, const auto& value) {
    property = value;
    return *this;
  }
  Option& checked(std::function<bool(const Json&)> passes, std::string remedy);
  template <typename T>
  T convert(const std::string& text) const;

  std::vector<std::string> names_;
  Field field_;
  std::string help_;
  std::string section_;
  std::vector<Check> checks_;
  std::vector<std::string> choices_;
  std::optional<std::string> bare_value_;
  bool required_ = false;
  bool is_path_ = false;
  bool has_credentials_ = false;
  bool is_secret_ = false;
  bool fixed_ = false;
  bool per_host_ = false;
};

// Nothing for a word that is neither true nor false.
std::optional<bool> parse_switch(const std::string& text);

// No shell has seen a path from a config file or from Python.
std::string with_home_expanded(const std::string& path);

// Makes a spec that starts with an existing path, such as "data.jsonl#100" or "rewards.py:score", absolute.
std::string with_absolute_path(const std::string& spec);

}  // namespace onefold
