#include "cli/translation.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace onefold {
namespace {

std::vector<std::string> with_our_values(std::vector<std::string> values, std::string_view pairs) {
  for (const std::string& pair : split_words(pairs)) {
    const size_t equals = pair.find('=');
    for (std::string& value : values) {
      if (lowercased(value) == pair.substr(0, equals)) value = pair.substr(equals + 1);
    }
    std::erase(values, "");
  }
  return values;
}

}  // namespace

std::span<const Stack* const> stacks() {
  static const std::array kStacks{&verl_stack(),         &slime_stack(),        &trl_stack(),
                                  &swift_stack(),        &transformers_stack(), &megatron_stack(),
                                  &llama_factory_stack()};
  return kStacks;
}

const Entry* entry_for(const Flag& flag, std::string_view command) {
  for (const Stack* stack : stacks()) {
    for (const Entry& entry : stack->options) {
      const bool applies = entry.commands.empty() || Flag{std::string(command)}.is_one_of(entry.commands);
      if (applies && flag.is_one_of(entry.names)) return &entry;
    }
  }
  return nullptr;
}

Translation::Translation(std::string_view command, const std::vector<Flag>& given) : command_(command) {
  const auto noting_problems = [&](const auto& work) {
    try {
      work();
    } catch (const Refusal& error) {
      problems.emplace_back(error.what());
    }
  };
  for (const Flag& flag : given) noting_problems([&] { add(flag); });
  for (const Stack* stack : stacks()) {
    if (stack->combine != nullptr) noting_problems([&] { stack->combine(*this); });
  }
  for (const Flag& flag : implied_) {
    if (ours(flag.name) == nullptr) flags.push_back(flag);
  }
}

void Translation::add(const Flag& flag) {
  using Rule = Entry::Rule;
  const Entry* entry = entry_for(flag, command_);
  if (entry == nullptr) {
    flags.push_back(flag);
    return;
  }
  if (is_none(flag) || (entry->needs_positive && flag.number().value_or(1) <= 0)) return;
  typed_.push_back(flag);
  if (entry->rule == Rule::kRenamed) {
    const bool is_bare = flag.values.empty() && !entry->values.empty();
    const Flag own{std::string(entry->detail),
                   with_our_values(is_bare ? std::vector{flag.value()} : flag.values, entry->values)};
    if (!own.values.empty() || entry->values.empty()) flags.push_back(own);
  } else if (entry->rule == Rule::kMeans) {
    if (flag.is_on()) imply(split_words(entry->detail)[0], split_words(entry->detail)[1]);
  } else if (entry->rule != Rule::kCombined) {
    if (entry->rule == Rule::kOnly) flag.check_is_one_of(entry->detail, entry->remedy);
    // It only names the command.
    if (flag.name != "rlhf-type") ignored.push_back(flag);
  }
}

void mask_off_policy_answers(Translation& job, const Flag& threshold) {
  job.imply("use-opsm", "true");
  job.imply("opsm-delta", threshold.value());
  job.imply("opsm-against", "sampler");
}

std::pair<std::string, std::string> level_and_mode_of(const Flag& importance_sampling) {
  importance_sampling.check_is_one_of("token_truncate token_mask sequence_truncate sequence_mask",
                                      "use token_truncate, token_mask, sequence_truncate or sequence_mask");
  const std::vector<std::string> parts =
      split_words(replaced(lowercased(importance_sampling.value()), "_", " "));
  return {parts[0], parts[1]};
}

}  // namespace onefold
