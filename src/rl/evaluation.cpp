#include "rl/evaluation.h"

#include "base/error.h"
#include "base/log.h"
#include "cli/option.h"

namespace onefold {

std::vector<std::string> EvaluationOptions::sources() const {
  const std::vector<std::string>& words = prompt_data;
  std::set<std::string> names;
  std::vector<std::string> sources;
  for (size_t i = 0; i < words.size(); ++i) {
    const fs::path path = DataSpec::parse(words[i]).path;
    const bool is_name = i + 1 < words.size() && !path.has_parent_path() && !is_named_as_data(path) &&
                         !fs::is_regular_file(path);
    const std::string name = is_name ? words[i++] : path.stem().string();
    if (name.empty() || !names.insert(name).second)
      refuse("--eval-prompt-data {0} needs a name of its own; write NAME {0}", words[i]);
    sources.insert(sources.end(), {name, with_absolute_path(words[i])});
  }
  return sources;
}

RolloutConfig EvaluationOptions::config(RolloutConfig training) const {
  ops::SamplingRule& rule = training.sampling.rule;
  rule.temperature = temperature.value_or(rule.temperature);
  rule.top_p = top_p.value_or(rule.top_p);
  training.sampling.records_routes = false;
  training.answers = answers.value_or(training.answers);
  training.max_new_tokens = max_response_length.value_or(training.max_new_tokens);
  training.is_evaluation = true;
  return training;
}

Evaluation::Evaluation(const EvaluationOptions& options, const RolloutConfig& training,
                       const ReadPrompts& read_prompts, std::vector<Prompt> held_out, const Rewards& rewards,
                       int64_t seed, const World& world)
    : config_(options.config(training)),
      key_(RandomKey(seed) / "evaluation"),
      rewards_(world.from_leader([&] { return rewards.names(); })) {
  sources_ = world.from_leader([&] { return options.sources(); });
  for (size_t i = 0; i < sources_.size(); i += 2) sets_[sources_[i]] = read_prompts({sources_[i + 1]});
  if (!held_out.empty()) sets_["validation"] = std::move(held_out);
}

int64_t Evaluation::largest_image() const {
  int64_t largest = 0;
  for (const auto& set : sets_) largest = std::max(largest, largest_image_of(set.second));
  return largest;
}

int64_t Evaluation::longest_prompt() const {
  int64_t longest = 0;
  for (const auto& set : sets_) longest = std::max(longest, longest_of(set.second));
  return longest;
}

std::vector<std::string> Evaluation::metric_names() const {
  std::vector<std::string> names;
  for (const auto& set : sets_) {
    for (const std::string& suffix : RewardFigures::comparable_names(rewards_, config_.answers))
      names.push_back("eval/" + set.first + suffix);
  }
  return names;
}

Json Evaluation::run(Sampler& sampler, int64_t weight_version, const Keep& keep) const {
  Json metrics = Json::object();
  for (const auto& [name, prompts] : sets_) {
    const Rollout rollout = sampler.run(draw_each(prompts, key_), config_, weight_version);
    rollout.tally().report_failures();
    for (size_t i = 0; i < prompts.size(); ++i) keep(name, rollout.groups[i], prompts[i]);
    const RewardFigures figures(rollout.groups, rewards_);
    Mean truncated;
    for (const AnswerGroup& group : rollout.groups) {
      for (const Trajectory& answer : group) truncated.add(answer.truncated());
    }
    note("eval/{} at version {}{}: {}", name, weight_version,
         truncated.sum() > 0 ? formatted(", with {:.0f}% cut off", std::ceil(100 * truncated.value())) : "",
         figures.text());
    metrics[formatted("eval/{}/truncated_ratio", name)] = truncated.value();
    metrics.update(figures.metrics("eval/" + name));
  }
  return metrics;
}

}  // namespace onefold
