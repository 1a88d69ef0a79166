#include "report/evaluation_changes.h"

#include <algorithm>
#include <map>

#include "base/numbers.h"
#include "report/concerns.h"
#include "report/run_files.h"

namespace onefold {
namespace {

constexpr size_t kPromptsShown = 6;
constexpr const char* kSum = "";

// To one prompt.
struct Answers {
  Json question;
  Json best;
  Json worst;
  std::map<std::string, Mean> rewards;
};
using AnswersBySet = std::map<std::string, std::map<std::string, Answers>>;

Json part_of(const Json& line, std::initializer_list<const char*> keys) {
  Json part;
  for (const char* key : keys) part[key] = member(line, key);
  return part;
}

AnswersBySet read_answers(const fs::path& file) {
  AnswersBySet sets;
  for_each_line(file, [&](const Json& line) {
    // With its text, in case a resumed run has other prompts.
    Answers& answers =
        sets[to_plain_text(member(line, "set"))][to_text(part_of(line, {"prompt_index", "prompt"}))];
    if (answers.question.is_null()) answers.question = part_of(line, {"prompt", "label", "thumbnails"});
    if (!member(line, "reward").is_number()) return;
    answers.rewards[kSum].add(number_of(line, "reward"));
    for (const char* key : {"rewards", "reward_extras"}) {
      for (const auto& [name, value] : member(line, key).items())
        answers.rewards[name].add(number_of(line[key], name));
    }
    const Json answer = part_of(line, {"response", "reward", "rewards", "finish_reason", "spans"});
    if (answers.best.is_null() || answer["reward"] > answers.best["reward"]) answers.best = answer;
    if (answers.worst.is_null() || answer["reward"] < answers.worst["reward"]) answers.worst = answer;
  });
  return sets;
}

// Of means that may have been summed in another order.
int direction_of(double before, double after) {
  constexpr double kRounding = 1e-9;
  return static_cast<int>(after > before + kRounding) - static_cast<int>(after < before - kRounding);
}

// Of one reward, over the prompts.
struct Change {
  void add(double then, double now) {
    before.add(then);
    after.add(now);
    gained += direction_of(then, now) > 0 ? 1 : 0;
    lost += direction_of(then, now) < 0 ? 1 : 0;
  }

  Mean before;
  Mean after;
  int64_t gained = 0;
  int64_t lost = 0;
};

Json both_answers(const Answers& before, const Answers& after, bool is_gained) {
  Json both = before.question;
  both["before"] = is_gained ? before.worst : before.best;
  both["after"] = is_gained ? after.best : after.worst;
  both["before"]["mean"] = before.rewards.at(kSum).value();
  both["after"]["mean"] = after.rewards.at(kSum).value();
  return both;
}

Json largest_changes(std::vector<Json> prompts) {
  std::ranges::stable_sort(prompts, std::greater(), [](const Json& both) {
    return std::abs(number_of(both["after"], "mean") - number_of(both["before"], "mean"));
  });
  prompts.resize(std::min(prompts.size(), kPromptsShown));
  return prompts;
}

Json changes_in(const std::map<std::string, Answers>& first, const std::map<std::string, Answers>& last) {
  std::map<std::string, Change> changes;
  std::vector<Json> gained;
  std::vector<Json> lost;
  for (const auto& [prompt, after] : last) {
    if (!first.contains(prompt)) continue;
    const Answers& before = first.at(prompt);
    for (const auto& [name, now] : after.rewards) {
      if (before.rewards.contains(name)) changes[name].add(before.rewards.at(name).value(), now.value());
    }
    if (before.best.is_null() || after.best.is_null()) continue;
    const int direction = direction_of(before.rewards.at(kSum).value(), after.rewards.at(kSum).value());
    if (direction > 0) gained.push_back(both_answers(before, after, /*is_gained=*/true));
    if (direction < 0) lost.push_back(both_answers(before, after, /*is_gained=*/false));
  }
  Json result{{"prompts", changes[kSum].after.count()},
              {"gained", largest_changes(std::move(gained))},
              {"lost", largest_changes(std::move(lost))}};
  for (const auto& [name, change] : changes) {
    if (name != kSum && changes.size() == 2) continue;
    result["rewards"].push_back({{"name", name == kSum ? "reward" : name},
                                 {"before", change.before.value()},
                                 {"after", change.after.value()},
                                 {"gained", change.gained},
                                 {"lost", change.lost}});
  }
  return result;
}

}  // namespace

Json evaluation_changes(const fs::path& folder, int64_t first_step, int64_t last_step) {
  const AnswersBySet first = read_answers(folder / evaluation_file(first_step));
  Json sets = Json::array();
  for (const auto& [name, last] : read_answers(folder / evaluation_file(last_step))) {
    if (!first.contains(name)) continue;
    sets.push_back(changes_in(first.at(name), last));
    sets.back().update({{"set", name}, {"first_step", first_step}, {"last_step", last_step}});
  }
  return sets;
}

}  // namespace onefold
