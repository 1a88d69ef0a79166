#include "cli/parser.h"

#include <map>

#include "base/error.h"
#include "base/log.h"

namespace onefold {
namespace {

constexpr size_t kHelpColumn = 30;
constexpr size_t kHelpWidth = 110;

std::string key_of(const Option& option) { return replaced(option.name(), "-", "_"); }

Json rules_version_of(const Json& saved) { return member_or(saved, "rules_version", Json(1)); }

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

Json described(const std::deque<Option>& options) {
  Json entries = Json::array();
  for (const Option& option : options) {
    entries.push_back({{"names", option.names()},
                       {"value", option.placeholder()},
                       {"help", option.help()},
                       {"section", option.section()}});
  }
  return entries;
}

}  // namespace

Option* Parser::lookup(const std::string& name) {
  const auto found = std::ranges::find_if(
      options_, [&](const Option& option) { return std::ranges::count(option.names(), name) > 0; });
  return found == options_.end() ? nullptr : &*found;
}

std::string Parser::complaint_about(const Flag& unknown) const {
  std::vector<std::string> names = accepts_foreign_ ? line_.foreign.names() : std::vector<std::string>();
  for (const Option& option : options_)
    names.insert(names.begin(), option.names().begin(), option.names().end());
  const Flag close{nearest(unknown.name, names)};
  return formatted("onefold {} has no option {}{}", line_.command, unknown.spelled(),
                   close.name.empty() ? "" : "; the nearest is " + close.spelled());
}

// transformers turns a switch off with --no_NAME.
Flag Parser::without_negation(Flag flag) {
  if (!flag.name.starts_with("no-") || !flag.values.empty() || lookup(flag.name) != nullptr ||
      line_.foreign.knows(flag))
    return flag;
  const Flag negated{flag.name.substr(3), {"false"}};
  const Option* option = lookup(negated.name);
  const bool is_switch = option != nullptr ? option->is_switch() : line_.foreign.knows(negated);
  return is_switch ? negated : flag;
}

// Repeated, a list grows, and any other option keeps its last value.
void Parser::set(const std::vector<Flag>& flags, std::vector<std::string>& problems) {
  std::map<std::string, std::vector<std::string>> texts;
  for (const Flag& flag : flags) {
    const Option* option = lookup(flag.name);
    if (option == nullptr) {
      problems.push_back(complaint_about(flag));
      continue;
    }
    std::vector<std::string>& gathered = texts[option->name()];
    if (!option->takes_a_list()) gathered.clear();
    gathered.insert(gathered.end(), flag.values.begin(), flag.values.end());
  }
  for (Option& option : options_) {
    if (!texts.contains(option.name())) continue;
    try {
      option.set(texts[option.name()]);
    } catch (const Refusal& error) {
      problems.emplace_back(error.what());
    }
    line_.given.insert(option.name());
  }
}

void Parser::apply(std::vector<Flag> flags, const std::string& origin, bool is_saved) {
  std::vector<std::string> problems;
  if (accepts_foreign_ && !is_saved) flags = line_.foreign.translate(flags, problems);
  set(flags, problems);
  for (const std::string& problem : problems) {
    if (std::ranges::count(problems_, origin + problem) == 0) problems_.push_back(origin + problem);
  }
}

void Parser::refuse_any_problems() const {
  if (problems_.size() > 1) {
    refuse("{} cannot be used, and --help lists those that can:\n  {}",
           counted(std::ssize(problems_), "option"), joined(problems_, "\n  "));
  }
  if (problems_.empty()) return;
  refuse("{}{}", problems_[0], problems_[0].find(';') == kNowhere ? "; --help lists them all" : "");
}

void Parser::apply_config(const fs::path& path, Files& files, std::string_view left_out) {
  Json config = files.read_yaml(path);
  if (!config.is_object()) refuse("{} is not a mapping; write one `option: value` per line", path.string());
  if (member(config, kConfigVersionKey) > kConfigVersion)
    refuse("{} was written by a newer release; upgrade Onefold", path.string());
  const bool is_saved = config.contains(kConfigVersionKey);
  if (is_saved) {
    is_from_saved_config_ = true;
    line_.foreign.follow_saved_config();
    // Runs have saved this option, which is gone.
    config.erase("experimental_kernels");
    if (has("rules-version")) config["rules_version"] = rules_version_of(config);
  }
  config.erase(kConfigVersionKey);
  std::vector<Flag> flags = flags_of(config);
  for (Flag& flag : flags) {
    if (flag.values.empty() && accepts_foreign_ && !is_saved && line_.foreign.knows(flag))
      flag.values = {"None"};
  }
  // An empty value leaves one of our options as it is.
  std::erase_if(flags, [&](const Flag& flag) {
    return (flag.values.empty() && has(flag.name)) || flag.is_one_of(left_out);
  });
  apply(std::move(flags), path.string() + ": ", is_saved);
}

// So that a run goes on with no other option.
void Parser::apply_config_of_resumed(const std::vector<Flag>& flags, Files& files) {
  const Flag* resumes = last_named(flags, "resume");
  const auto names_the_job = [](const Flag& flag) {
    return flag.is_one_of("config model hf-checkpoint model-name-or-path model.path");
  };
  if (!accepts_foreign_ || resumes == nullptr || !resumes->is_on() ||
      std::ranges::any_of(flags, names_the_job))
    return;
  const Flag* named = last_named(flags, "output-dir");
  const fs::path folder =
      with_home_expanded(named != nullptr ? named->value() : to_plain_text(find("output-dir").value()));
  if (std::error_code ignored; !fs::exists(folder / "config.yaml", ignored))
    refuse("--resume: {} holds no run; check --output-dir, or give all the job's options", folder.string());
  apply_config(folder / "config.yaml", files, /*left_out=*/"exit-interval output-dir");
  if (!problems_.empty())
    refuse("--resume: {} holds a run of another command than {}; use that one", folder.string(),
           line_.command);
}

Json Parser::resumed_config(Files& files) {
  const fs::path path = fs::path(find("output-dir").value().get<std::string>()) / "config.yaml";
  if (std::error_code ignored; find("resume").value() != true || !fs::exists(path, ignored)) return {};
  const Json saved = files.read_yaml(path);
  return saved.contains(kConfigVersionKey) ? saved : Json();
}

void Parser::apply_stack_rules(Files& files) {
  if (const Json saved = resumed_config(files); !saved.is_null() && !line_.was_given("rules-version"))
    find("rules-version").set({to_plain_text(rules_version_of(saved))});
  set(line_.foreign.derive(values()), problems_);
  refuse_any_problems();
  if (find("rules-version").value() == 1) {
    note("this run was begun under --rules-version 1, and keeps the rows and the defaults that it had");
    return;
  }
  // A saved config leaves nothing open.
  if (is_from_saved_config_) return;
  const auto [stack, defaults] = line_.foreign.recognise(values());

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
  if (!changes.empty()) note("as in {}, the options that are left out mean: {}", stack, joined(changes, " "));
}

void Parser::apply_configs(const std::vector<Flag>& flags, Files& files) {
  // What the command line names is not read from a config, so that it can also turn that off.
  std::string overridden;
  for (const Flag& flag : flags)
    overridden += flag.name + (flag.name == "overwrite" && flag.is_on() ? " resume " : " ");
  apply_config_of_resumed(flags, files);
  for (const auto& [name, values] : flags) {
    if (name != "config") continue;
    if (values.size() != 1) refuse("--config takes one YAML file");
    apply_config(values.front(), files, overridden);
  }
}

CommandLine Parser::parse(const Arguments& arguments, Files& files) {
  std::vector<Flag> flags = split_flags(accepts_operands_ ? without_operands(arguments) : arguments);
  if (std::ranges::count(flags, "help", &Flag::name) > 0)
    throw HelpRequested(help_text(options_, line_.command, example_), described(options_));

  if (accepts_foreign_) {
    for (Flag& flag : flags) flag = without_negation(std::move(flag));
  }
  apply_configs(flags, files);
  std::erase_if(flags, [](const Flag& flag) { return flag.name == "config"; });
  // A saved config's rules are for its own data.
  if (has("rules-version") && is_from_saved_config_ &&
      std::ranges::any_of(flags, [](const Flag& flag) { return flag.is_one_of("dataset prompt-data"); })) {
    find("rules-version").set({std::to_string(kRulesVersion)});
    line_.given.erase("rules-version");
  }
  apply(std::move(flags), /*origin=*/"", /*is_saved=*/false);
  refuse_any_problems();
  line_.foreign.note_ignored();
  if (accepts_foreign_) apply_stack_rules(files);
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
