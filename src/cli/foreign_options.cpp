#include "cli/foreign_options.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/numbers.h"
#include "cli/translation.h"

namespace onefold {

std::vector<std::string> ForeignOptions::names() const {
  std::vector<std::string> all;
  for (const Stack* stack : stacks()) {
    for (const Entry& entry : stack->options) {
      if (!entry.commands.empty() && !job_.is_of(entry.commands)) continue;
      std::ranges::copy_if(split_words(entry.names), std::back_inserter(all), [](const std::string& name) {
        return !name.ends_with('-') && !name.ends_with('.');
      });
    }
  }
  return all;
}

bool ForeignOptions::knows(const Flag& flag) const { return entry_for(flag, job_.command) != nullptr; }

std::vector<Flag> ForeignOptions::translate(const std::vector<Flag>& flags,
                                            std::vector<std::string>& problems) {
  job_.typed.insert(job_.typed.end(), flags.begin(), flags.end());
  Translation translation(job_.command, flags);
  std::ranges::move(translation.ignored, std::back_inserter(ignored_));
  std::ranges::move(translation.problems, std::back_inserter(problems));
  return std::move(translation.flags);
}

std::vector<Flag> ForeignOptions::derive(const Json& values) {
  job_.values = values;
  std::vector<Flag> flags;
  for (const Stack* stack : stacks()) {
    if (stack->derive != nullptr) std::ranges::move(stack->derive(job_), std::back_inserter(flags));
  }
  return flags;
}

std::pair<std::string, StackDefaults> ForeignOptions::recognise(const Json& values) {
  job_.values = values;
  const auto named = member_or<std::string>(values, "defaults_of", "auto");
  for (const Stack* stack : stacks()) {
    if (stack->defaults == nullptr) continue;
    if (named == "auto" ? !stack->recognises(job_) : lowercased(split_words(stack->name)[0]) != named)
      continue;
    defaults_ = stack->defaults(job_);
    return {std::string(stack->name), defaults_};
  }
  return {};
}

std::optional<int64_t> ForeignOptions::count_of(std::string_view name) const {
  const Flag* flag = job_.find(name);
  return flag == nullptr ? std::nullopt : std::optional(flag->count());
}

std::optional<int64_t> ForeignOptions::batch_size(int64_t replicas) const {
  constexpr int64_t kUsualBatch = 16;
  const auto per_device = count_of("per-device-train-batch-size");
  const auto passes = count_of("gradient-accumulation-steps");
  if (!passes && (job_.has_own_batch() || (!per_device && !defaults_.device_batch))) return std::nullopt;
  const int64_t pass =
      replicas *
      per_device.value_or(count_of("micro-batch-size").value_or(defaults_.device_batch.value_or(1)));
  return pass * passes.value_or(ceil_div(defaults_.device_batch ? defaults_.least_batch : kUsualBatch, pass));
}

std::optional<ForeignOptions::RoundSize> ForeignOptions::round_size(int64_t replicas,
                                                                    int64_t answers_per_prompt) const {
  const bool accumulates =
      job_.has_any("gradient-accumulation-steps generation-batch-size steps-per-generation");
  if (job_.has_own_batch()) {
    if (!accumulates) return std::nullopt;
    refuse(
        "--rollout-batch-size and --global-batch-size, and a batch per device with its accumulation, are "
        "alternatives; give the batch in one way");
  }
  if (!accumulates && !job_.has_any("per-device-train-batch-size") && !defaults_.device_batch)
    return std::nullopt;
  const int64_t pass =
      replicas * count_of("per-device-train-batch-size").value_or(defaults_.device_batch.value_or(1));
  const int64_t passes = count_of("gradient-accumulation-steps").value_or(1);
  RoundSize size{
      count_of("generation-batch-size").value_or(pass * count_of("steps-per-generation").value_or(passes)),
      pass * passes};
  // Several generations before one update are all of one policy.
  if (size.per_step % size.per_round == 0 && job_.value("ppo_epochs") == 1) size.per_round = size.per_step;
  if (size.per_round % answers_per_prompt != 0 || size.per_round % size.per_step != 0) {
    refuse(
        "with {}, a generation has {} samples, which are not whole groups of {} and whole steps of {}; "
        "change --nproc-per-node, --per_device_train_batch_size or --gradient_accumulation_steps",
        counted(replicas, "data-parallel rank"), size.per_round, answers_per_prompt, size.per_step);
  }
  return size;
}

void ForeignOptions::note_ignored() const {
  std::vector<std::string> spelled;
  for (const Flag& flag : ignored_) {
    if (std::ranges::count(spelled, flag.spelled()) == 0) spelled.push_back(flag.spelled());
  }
  if (!spelled.empty()) note("these options have no meaning here, and are ignored: {}", joined(spelled, " "));
}

void ForeignOptions::check_against(const Json& model_config) const {
  const Json& config = model_config.contains("text_config") ? model_config["text_config"] : model_config;
  for (const Flag& flag : ignored_) {
    const Entry* entry = entry_for(flag, job_.command);
    if (entry == nullptr || entry->rule != Entry::Rule::kShape) continue;
    const std::string key(entry->detail);
    const Json& stated = member(config.contains(key) ? config : member(config, "rope_parameters"), key);
    if (stated.is_number() && flag.number() != stated.get<double>()) {
      refuse(
          R"(--{} is {}, but the model's config.json has "{}": {}; leave the option out, or check --model)",
          flag.name, flag.value(), key, to_text(stated));
    }
  }
}

}  // namespace onefold
