#pragma once

#include <deque>

#include "base/text.h"
#include "cli/command_line.h"
#include "cli/option.h"
#include "host/files.h"

namespace onefold {

using Arguments = std::vector<std::string>;

// what() is the help text.
struct HelpRequested : std::runtime_error {
  explicit HelpRequested(const std::string& text, Json described = Json::array())
      : std::runtime_error(text), options(std::make_shared<Json>(std::move(described))) {}
  std::shared_ptr<Json> options;  // from which the manual and the Python types are generated
};

// Flags, config files, help and the saved config all derive from one declaration of a command's options.
class Parser {
 public:
  Parser(std::string command, std::string example)
      : example_(std::move(example)), line_{std::move(command)} {}

  // Adds options under one heading of the help. A field's present value is the default, and parse() fills it.
  struct Section {
    Option& operator()(std::string name, auto& field, std::string help) const {
      return options->emplace_back(std::move(name), &field, std::move(help), title);
    }

    std::deque<Option>* options;
    std::string title;
  };

  Section section(std::string title) { return {&options_, std::move(title)}; }
  bool has(const std::string& name) const { return std::ranges::count(options_, name, &Option::name) > 0; }
  void require_only(const std::string& name);
  void accept_foreign_options() {
    accepts_foreign_ = true;
    line_.foreign = ForeignOptions(split_words(line_.command).back());
  }
  // Words that are no option's value. Then no option may take a list.
  void accept_operands() { accepts_operands_ = true; }

  // --config first, then the flags, which override it.
  CommandLine parse(const Arguments& arguments, Files& files);

 private:
  // Null if there is none.
  Option* lookup(const std::string& name);
  Option& find(const std::string& name) { return *lookup(name); }
  std::string complaint_about(const Flag& unknown) const;
  Flag without_negation(Flag flag);
  Json values() const;
  Arguments without_operands(const Arguments& arguments);
  void set(const std::vector<Flag>& flags, std::vector<std::string>& problems);
  // `origin` goes before each of their problems, which are gathered so that one attempt shows them all.
  void apply(std::vector<Flag> flags, const std::string& origin, bool is_saved);
  void refuse_any_problems() const;
  void apply_config(const fs::path& path, Files& files, std::string_view left_out);
  void apply_config_of_resumed(const std::vector<Flag>& flags, Files& files);
  void apply_configs(const std::vector<Flag>& flags, Files& files);
  // The saved config of the run that is resumed, or null.
  Json resumed_config(Files& files);
  void apply_stack_rules(Files& files);

  std::string example_;
  CommandLine line_;
  std::deque<Option> options_;
  std::vector<std::string> problems_;
  bool accepts_foreign_ = false;
  bool accepts_operands_ = false;
  bool is_from_saved_config_ = false;
};

// Commands hold both results as const: `const auto [options, line] = parse<SftOptions>(...)`.
template <typename Options>
std::pair<Options, CommandLine> parse(Parser parser, const Arguments& arguments, Files& files) {
  Options options;
  options.declare(parser);
  CommandLine line = parser.parse(arguments, files);
  return {std::move(options), std::move(line)};
}

}  // namespace onefold
