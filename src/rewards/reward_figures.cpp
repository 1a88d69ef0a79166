#include "rewards/reward_figures.h"

#include <algorithm>

#include "base/text.h"
#include "rewards/builtin_rewards.h"

namespace onefold {
namespace {

// 1, 2, 4, ... and the group size.
std::vector<int64_t> reported_ks(int64_t group_size) {
  std::vector<int64_t> ks;
  for (int64_t k = 1; k < group_size; k *= 2) ks.push_back(k);
  ks.push_back(group_size);
  return ks;
}

// Never rounded to all or none.
std::string share_scored_text(const Mean& scored) {
  const double percent = 100 * scored.value();
  return formatted("{:.0f}% of {} scored",
                   percent == 0 || percent == 100 ? percent : std::clamp(percent, 1.0, 99.0), scored.count());
}

void add_prompt(Estimate& estimate, const Mean& of_answers) {
  estimate.add(of_answers.sum(), static_cast<double>(of_answers.count()));
}

}  // namespace

double pass_at_k(int64_t right, int64_t answers, int64_t k) {
  double all_wrong = 1;
  for (int64_t i = 0; i < k; ++i) all_wrong *= ratio(std::max<int64_t>(0, answers - right - i), answers - i);
  return 1 - all_wrong;
}

std::vector<std::string> RewardFigures::comparable_names(const std::vector<std::string>& rewards,
                                                         int64_t group_size) {
  std::vector<std::string> names{""};
  for (const std::string& reward : rewards) {
    names.push_back("/reward/" + reward);
    if (gives_partial_credit(reward)) continue;
    for (const int64_t k : reported_ks(group_size)) {
      names.push_back(formatted("/reward/{}/pass@{}", reward, k));
      if (rewards.size() == 1) names.push_back(formatted("/pass@{}", k));
    }
  }
  return names;
}

RewardFigures::RewardFigures(const std::vector<AnswerGroup>& groups,
                             const std::vector<std::string>& rewards) {
  for (const AnswerGroup& group : groups) {
    Mean own;
    for (const Trajectory& answer : group) {
      sum_.scored.add(answer.raw_reward.has_value());
      if (answer.raw_reward) own.add(*answer.raw_reward);
    }
    add_prompt(sum_.mean, own);
  }
  for (const std::string& name : rewards) by_name_[name] = figures_of(name, groups);
  if (by_name_.size() == 1) sum_.passes = by_name_.begin()->second.passes;
}

RewardFigures::Figures RewardFigures::figures_of(const std::string& reward,
                                                 const std::vector<AnswerGroup>& groups) {
  Figures figures;
  bool is_right_or_wrong = !gives_partial_credit(reward);
  for (const AnswerGroup& group : groups) {
    int64_t right = 0;
    bool applies = false;
    Mean own;
    std::map<std::string, Mean> extras;
    for (const Trajectory& answer : group) {
      const auto found = answer.rewards_by_name.find(reward);
      const bool is_scored = found != answer.rewards_by_name.end();
      figures.scored.add(is_scored);
      applies |= is_scored || !answer.raw_reward;
      if (!is_scored) continue;
      own.add(found->second);
      for (const auto& [name, value] : answer.reward_extras) {
        if (name.starts_with(reward + "/")) extras[name.substr(reward.size() + 1)].add(value);
      }
      right += found->second == 1 ? 1 : 0;
      is_right_or_wrong &= found->second == 0 || std::abs(found->second) == 1;
    }
    add_prompt(figures.mean, own);
    for (const auto& [key, values] : extras) add_prompt(figures.extras[key], values);
    if (!applies) continue;
    for (const int64_t k : reported_ks(std::ssize(group)))
      figures.passes[k].add(pass_at_k(right, std::ssize(group), k));
  }
  if (!is_right_or_wrong) figures.passes.clear();
  return figures;
}

void RewardFigures::Figures::add_to(Json& metrics, const std::string& name) const {
  for (const auto& [key, extra] : extras) {
    metrics[formatted("{}/{}", name, key)] = extra.mean();
    extra.add_interval_to(metrics, formatted("{}/{}", name, key));
  }
  if (scored.sum() > 0) metrics[name] = mean.mean();
  mean.add_interval_to(metrics, name);
  metrics[name + "/scored_ratio"] = scored.value();
  for (const auto& [k, passed] : passes) metrics[formatted("{}/pass@{}", name, k)] = passed.value();
}

Json RewardFigures::metrics(const std::string& prefix) const {
  Json metrics = Json::object();
  sum_.add_to(metrics, prefix);
  for (const auto& [name, figures] : by_name_)
    figures.add_to(metrics, formatted("{}/reward/{}", prefix, name));
  return metrics;
}

std::string RewardFigures::Figures::text() const {
  std::string text = formatted("{} ({})", scored.sum() > 0 ? formatted("{:.4f}", mean.mean()) : "-",
                               share_scored_text(scored));
  for (const auto& [k, passed] : passes) text += formatted(", pass@{} {:.4f}", k, passed.value());
  for (const auto& [key, extra] : extras) text += formatted(", {} {:.4f}", key, extra.mean());
  return text + mean.interval_text();
}

std::string RewardFigures::text() const {
  std::string text = "mean reward " + sum_.text();
  for (const auto& [name, figures] : by_name_) {
    if (by_name_.size() > 1 || !figures.extras.empty()) text += formatted("\n  {} {}", name, figures.text());
  }
  return text;
}

std::string RewardFigures::text(const RewardTally& tally) const {
  std::string text = "mean reward " + sum_.text();
  for (const auto& [name, figures] : by_name_)
    text += formatted("\n  {} {}; {}", name, figures.text(), counted(tally.failures_of(name), "failure"));
  return text;
}

}  // namespace onefold
