#include "cli/parser.h"

#include <map>

#include "base/error.h"
#include "base/log.h"
#include "cli/stack_defaults.h"

namespace onefold {
namespace {

constexpr size_t kHelpColumn = 30;
constexpr size_t kHelpWidth = 110;

std::string key_of(const Option& option) { return replaced(option.name(), "-", "_"); }

Json rules_version_of(const Json& saved) { return member_or(saved, "rules_version", Json(1)); }

// A flag's values run up to the next flag. "--name=value" takes a value that looks like a flag.
std::vector<Flag> split_flags(const std::vector<std::string>& arguments) {
  std::vector<Flag> flags;
  for (const std::string& argument : arguments) {
    if (argument == "-h") {
      flags.push_back({"help"});
    } else if (argument.starts_with("--")) {
      const size_t equals = std::min(argument.find('='), argument.size());
      flags.push_back({replaced(argument.substr(2, equals - 2), "_", "-")});
      if (equals < argument.size()) flags.back().values.push_back(argument.substr(equals + 1));
    } else if (flags.empty()) {
      refuse(R"("{}" belongs to no option; options start with --, and --help lists them)", argument);
    } else {
      flags.back().values.push_back(argument);
    }
  }
  return flags;
}

std::string help_entry(const std::string& usage, std::string_view help) {
  std::string entry = "  " + usage;
  bool own_line = entry.size() + 2 > kHelpColumn;
  while (!help.empty()) {
    const size_t room = kHelpWidth - kHelpColumn;
    const std::string_view line = help.size() <= room ? help : help.substr(0, help.rfind(' ', room));
    entry += own_line ? "\n" + std::string(kHelpColumn, ' ') : std::string(kHelpColumn - entry.size(), ' ');
    entry += line;
    help = trimmed(help.substr(line.size()));
    own_line = true;
  }
  return entry + "\n";
}

std::string help_text(const std::deque<Option>& options, const std::string& command,
                      const std::string& example) {
  std::string text = formatted("\nExample: onefold {} {}\n\n", command, example);
  text += help_entry("--config PATH", "A YAML file of options; flags override it");
  std::string section;
  for (const Option& option : options) {
    if (option.section() != section) text += formatted("\n{}:\n", option.section());
    section = option.section();
    text +=
        help_entry(formatted("--{} {}", joined(option.names(), ", --"), option.placeholder()), option.help());
  }
  text.pop_back();
  return text;
}

}  // namespace

Option& Parser::find(const std::string& name) {
  std::vector<std::string> names;
  for (Option& option : options_) {
    if (std::ranges::count(option.names(), name) > 0) return option;
    names.insert(names.end(), option.names().begin(), option.names().end());
  }
  if (accepts_foreign_) std::ranges::move(ForeignOptions::names(), std::back_inserter(names));
  refuse("onefold {} has no option --{}; the nearest is --{}, and --help lists them all", line_.command, name,
         nearest(name, names));
}

// Repeated, a list grows, and any other option keeps its last value.
void Parser::apply(const std::vector<Flag>& flags) {
  std::map<std::string, std::vector<std::string>> texts;
  for (const auto& [name, values] :
       accepts_foreign_ ? line_.foreign.translate(split_words(line_.command).back(), flags) : flags) {
    const Option& option = find(name);
    std::vector<std::string>& gathered = texts[option.name()];
    if (!option.takes_a_list()) gathered.clear();
    gathered.insert(gathered.end(), values.begin(), values.end());
  }
  for (Option& option : options_) {
    if (!texts.contains(option.name())) continue;
    option.set(texts[option.name()]);
    line_.given.insert(option.name());
  }
}

void Parser::apply_config(const fs::path& path, Files& files) {
  Json config = files.read_yaml(path);
  if (!config.is_object()) refuse("{} is not a mapping; write one `option: value` per line", path.string());
  if (member(config, kConfigVersionKey) > kConfigVersion)
    refuse("{} was written by a newer release; upgrade Onefold", path.string());
  if (config.contains(kConfigVersionKey)) {
    is_from_saved_config_ = true;
    // Runs have saved this option, which is gone.
    config.erase("experimental_kernels");
    if (has("rules-version")) config["rules_version"] = rules_version_of(config);
  }
  config.erase(kConfigVersionKey);
  std::vector<Flag> flags;
  for (const auto& [name, value] : config.items()) {
    Flag flag{replaced(lowercased(name), "_", "-")};
    for (const Json& item : value.is_object() ? Json::array({value}) : value)
      flag.values.push_back(to_plain_text(item));
    // An empty value leaves one of our options as it is.
    if (!flag.values.empty() || !has(flag.name)) flags.push_back(std::move(flag));
  }
  try {
    apply(flags);
  } catch (const Refusal& error) {
    refuse("{}: {}", path.string(), error.what());
  }
}

Json Parser::resumed_config(Files& files) {
  const fs::path path = fs::path(find("output-dir").value().get<std::string>()) / "config.yaml";
  if (std::error_code ignored; find("resume").value() != true || !fs::exists(path, ignored)) return {};
  const Json saved = files.read_yaml(path);
  return saved.contains(kConfigVersionKey) ? saved : Json();
}

void Parser::apply_stack_defaults(Files& files) {
  if (const Json saved = resumed_config(files); !saved.is_null() && !line_.was_given("rules-version"))
    find("rules-version").set({to_plain_text(rules_version_of(saved))});
  if (find("rules-version").value() == 1) {
    note("this run was begun under --rules-version 1, and keeps the rows and the defaults that it had");
    return;
  }
  // A saved config leaves nothing open.
  if (is_from_saved_config_) return;
  const StackDefaults defaults = stack_defaults(has("train-iters"), line_.foreign.typed(), values());
  if (!defaults.question.empty()) refuse("{}", defaults.question);
  line_.is_swift_sft = defaults.is_swift_sft;

  std::vector<std::string> changes;
  const auto take = [&](const Flag& flag) {
    if (!has(flag.name)) return;
    Option& option = find(flag.name);
    const Json before = option.value();
    flag.values.empty() ? option.clear() : option.set(flag.values);
    if (option.value() == before) return;
    changes.push_back(flag.values.empty() ? "no --" + flag.name
                                          : formatted("--{} {}", flag.name, flag.value()));
  };
  for (const Flag& flag : defaults.flags) {
    if (!line_.was_given(flag.name)) take(flag);
  }
  std::ranges::for_each(defaults.overrides, take);
  if (!changes.empty())
    note("as in {}, the options that are left out mean: {}", defaults.stack, joined(changes, " "));
}

CommandLine Parser::parse(const Arguments& arguments, Files& files) {
  std::vector<Flag> flags = split_flags(accepts_operands_ ? without_operands(arguments) : arguments);
  if (std::ranges::count(flags, "help", &Flag::name) > 0) {
    Json described = Json::array();
    for (const Option& option : options_) {
      described.push_back({{"names", option.names()},
                           {"value", option.placeholder()},
                           {"help", option.help()},
                           {"section", option.section()}});
    }
    throw HelpRequested(help_text(options_, line_.command, example_), std::move(described));
  }

  for (const auto& [name, values] : flags) {
    if (name != "config") continue;
    if (values.size() != 1) refuse("--config takes one YAML file");
    apply_config(values.front(), files);
  }
  std::erase_if(flags, [](const Flag& flag) { return flag.name == "config"; });
  // A saved config's rules are for its own data.
  if (has("rules-version") && is_from_saved_config_ &&
      std::ranges::any_of(flags, [](const Flag& flag) { return flag.is_one_of("dataset prompt-data"); })) {
    find("rules-version").set({std::to_string(kRulesVersion)});
    line_.given.erase("rules-version");
  }
  apply(flags);
  line_.foreign.note_meaningless();
  if (accepts_foreign_) apply_stack_defaults(files);
  for (const Option& option : options_) {
    if (option.is_required() && !line_.was_given(option.name())) {
      refuse("--{} is required; for example: onefold {} {}", option.name(), line_.command, example_);
    }
    if (option.is_fixed_for_a_run()) line_.fixed_for_a_run.insert(key_of(option));
    if (option.is_per_host()) line_.per_host.insert(key_of(option));
    if (option.has_credentials()) line_.with_credentials.insert(key_of(option));
  }
  line_.values = values();
  return line_;
}

Arguments Parser::without_operands(const Arguments& arguments) {
  Arguments rest;
  const auto is_value_of_last = [&](const std::string& word) {
    if (rest.empty() || !rest.back().starts_with("--") || rest.back().find('=') != std::string::npos)
      return false;
    const std::string name = replaced(rest.back().substr(2), "_", "-");
    return !has(name) || !find(name).is_switch() || parse_switch(word).has_value();
  };
  for (const std::string& word : arguments)
    (word.starts_with("--") || word == "-h" || is_value_of_last(word) ? rest : line_.operands)
        .push_back(word);
  return rest;
}

Json Parser::values() const {
  Json values = Json::object();
  for (const Option& option : options_) values[key_of(option)] = option.value();
  return values;
}

void Parser::require_only(const std::string& name) {
  for (Option& option : options_) option.required(option.name() == name);
}

}  // namespace onefold
