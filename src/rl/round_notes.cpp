#include "rl/round_notes.h"

#include "base/log.h"
#include "rewards/builtin_rewards.h"

namespace onefold {
namespace {

constexpr double kSecondsBetweenSamples = 120;
constexpr int64_t kRoundsToCheckLabels = 3;

void show_sample(const Trajectory& answer, const Prompt& prompt) {
  std::string facts = answer.raw_reward ? formatted("reward {:.4g}", *answer.raw_reward) : "no reward";
  for (const auto& [name, reward] : answer.rewards_by_name) {
    if (answer.rewards_by_name.size() > 1) facts += formatted(", {} {:.4g}", name, reward);
  }
  if (!prompt.label.is_null()) facts += ", label " + abridged(to_text(prompt.label), 60);
  if (answer.is_episode()) facts += ", " + counted(answer.episode.turns, "turn");
  if (answer.truncated()) facts += ", cut off";
  const Json& question = prompt.content.is_array() ? prompt.content.back()["content"] : prompt.content;
  note("sample   {}\n  prompt {}\n  answer {}", facts, abridged(to_text(question), 160),
       abridged(to_text(answer.response_text), 320));
}

}  // namespace

void RoundNotes::add(const std::vector<AnswerGroup>& groups, const PromptOf& prompt_of) {
  if (groups.empty()) return;
  const Trajectory& first = groups.front().front();
  if (rounds_++ == 0 || since_sample_.seconds() >= kSecondsBetweenSamples) {
    show_sample(first, prompt_of(first.group));
    since_sample_ = {};
  }
  for (const std::string& reward : builtin_reward_names()) {
    if (rounds_ <= kRoundsToCheckLabels && first.rewards_by_name.contains(reward))
      look_for_better_labels(reward, groups, prompt_of);
  }
}

void RoundNotes::look_for_better_labels(const std::string& reward, const std::vector<AnswerGroup>& groups,
                                        const PromptOf& prompt_of) const {
  constexpr size_t kLongestLabel = 4096;
  constexpr int64_t kClearLead = 4;
  std::map<std::string, int64_t> right_by_column;
  int64_t right = 0;
  int64_t answers = 0;
  std::string in_use;
  for (const AnswerGroup& group : groups) {
    const Prompt prompt = prompt_of(group.front().group);
    in_use = label_key_of(prompt.row, label_key_);
    const auto right_by = [&](const Json& label) {
      return std::ranges::count_if(group, [&](const Trajectory& answer) {
        return grade(reward, answer.response_text, label).reward == 1;
      });
    };
    answers += std::ssize(group);
    right += right_by(prompt.label);
    for (const auto& [key, value] : prompt.row.items()) {
      if (!value.is_structured() && value != prompt.content && to_text(value).size() <= kLongestLabel)
        right_by_column[key] += right_by(value);
    }
  }
  const auto best =
      std::ranges::max_element(right_by_column, {}, [](const auto& column) { return column.second; });
  if (best == right_by_column.end() || best->second <= (kClearLead * right) + 1 || !LogSink::is_new("labels"))
    return;
  warn(
      "the reward {0} finds {1} of {2} answers right by the labels in {3}, and {4} by the column {5}; if "
      "that has the labels, pass --label-key {6}",
      reward, right, answers, to_text(in_use), best->second, to_text(best->first), shell_word(best->first));
}

}  // namespace onefold
