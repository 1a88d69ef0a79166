#pragma once

#include <span>

#include "cli/flag.h"

namespace onefold {

// What some options of another stack come to here. `names` are as Flag::is_one_of takes them.
struct Entry {
  enum class Rule : uint8_t { kRenamed, kMeans, kIgnored, kOnly, kShape, kCombined };

  constexpr Entry in(std::string_view only_these) const {
    return {rule, names, detail, remedy, only_these, values, needs_positive};
  }
  // As "theirs=ours theirs=ours". A value that becomes nothing is dropped.
  constexpr Entry with_values(std::string_view pairs) const {
    return {rule, names, detail, remedy, commands, pairs, needs_positive};
  }
  // 0 and -1 turn it off.
  constexpr Entry if_positive() const { return {rule, names, detail, remedy, commands, values, true}; }

  Rule rule;
  std::string_view names;
  std::string_view detail;
  std::string_view remedy;
  std::string_view commands;  // all if empty
  std::string_view values;
  bool needs_positive = false;
};

constexpr Entry renamed(std::string_view names, std::string_view ours) {
  return {Entry::Rule::kRenamed, names, ours};
}
// A switch for one of our options and its value, unless that option is given too.
constexpr Entry means(std::string_view names, std::string_view ours) {
  return {Entry::Rule::kMeans, names, ours};
}
// Another stack's plumbing, or what Onefold always does.
constexpr Entry ignored(std::string_view names) { return {Entry::Rule::kIgnored, names}; }
// Ignored with one of these values, and else refused.
constexpr Entry only(std::string_view names, std::string_view values, std::string_view remedy) {
  return {Entry::Rule::kOnly, names, values, remedy};
}
// Ignored if it agrees with this key of the model's config.
constexpr Entry shape(std::string_view names, std::string_view key) {
  return {Entry::Rule::kShape, names, key};
}
// Read together with others, by one of the stack's functions.
constexpr Entry combined(std::string_view names) { return {Entry::Rule::kCombined, names}; }

constexpr std::string_view kSampling = "grpo distill";
constexpr std::string_view kOffline = "sft dpo rm";

// All that a job was given, by flags and by config files other than a run's saved one.
struct PastedJob {
  bool is_of(std::string_view commands) const { return Flag{command}.is_one_of(commands); }
  bool has_any(std::string_view names) const;
  bool has_own_batch() const { return is_on_saved_config || has_any("global-batch-size rollout-batch-size"); }
  // Null if it was not given, or as None.
  const Flag* find(std::string_view name) const;
  bool is_on(std::string_view name, bool otherwise = false) const;
  std::string text(std::string_view name, std::string_view otherwise = "") const;
  double number(std::string_view name, double otherwise) const;
  const Json& value(const std::string& key) const { return member(values, key); }

  std::string command;
  std::vector<Flag> typed;  // before translation
  Json values;              // of our options, after it
  bool is_on_saved_config = false;
};

// What a job means by the options that it leaves out, where its own stack and Onefold differ.
struct StackDefaults {
  void add(std::initializer_list<Flag> more) { flags.insert(flags.end(), more); }

  std::vector<Flag> flags;
  std::vector<Flag> overrides;  // of options that were given, but that their stack ignores
  // Where the stack counts its batch per device.
  std::optional<int64_t> device_batch;
  int64_t least_batch = 1;  // to which it accumulates
};

class Translation;

// Another trainer, whose command lines paste. Any of its functions may be null.
struct Stack {
  std::string_view name;
  std::span<const Entry> options;
  // Within one config file or command line.
  void (*combine)(Translation&) = nullptr;
  // Once all of them are read: our flags for options that depend on others.
  std::vector<Flag> (*derive)(const PastedJob&) = nullptr;
  bool (*recognises)(const PastedJob&) = nullptr;
  StackDefaults (*defaults)(const PastedJob&) = nullptr;
};

// One file each, in stacks/.
const Stack& llama_factory_stack();
const Stack& megatron_stack();
const Stack& slime_stack();
const Stack& swift_stack();
const Stack& transformers_stack();
const Stack& trl_stack();
const Stack& verl_stack();

bool is_none(const Flag& flag);

}  // namespace onefold
