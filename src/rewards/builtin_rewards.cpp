#include "rewards/builtin_rewards.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "base/numbers.h"
#include "base/text.h"
#include "rewards/answers.h"
#include "rewards/math_equality.h"

namespace onefold {
namespace {

using Found = std::optional<std::string_view>;

// A reward finds an answer in the response, and compares it with the label.
struct Reward {
  Found (*find)(std::string_view response);
  // From 0 to 1, or none if it cannot tell.
  std::optional<double> (*compare)(std::string_view answer, std::string_view label);
  double lowest = 0;
};

Found whole_response(std::string_view response) { return trimmed(response); }

Found answer_after_thinking(std::string_view response) {
  const size_t end = response.rfind("</think>");
  return end == std::string_view::npos ? std::nullopt : find_final_answer(response.substr(end));
}

// A label may be a worked solution.
std::string_view final_answer_of(std::string_view label) { return find_final_answer(label).value_or(label); }

std::optional<double> same_number(std::string_view answer, std::string_view label) {
  return plainly_equal(answer, final_answer_of(label));
}

std::optional<double> same_text(std::string_view answer, std::string_view label) {
  return answer == label ? 1 : 0;
}

// As in SQuAD: lower case, with no punctuation and no articles.
std::multiset<std::string> words_of(std::string_view text) {
  std::string plain = lowercased(text);
  std::erase_if(plain, [](unsigned char symbol) { return std::ispunct(symbol) != 0; });
  const std::vector<std::string> all = split_words(plain);
  std::multiset<std::string> words(all.begin(), all.end());
  if (words.size() > 1) {  // alone, "A" is an answer
    for (const char* article : {"a", "an", "the"}) words.erase(article);
  }
  return words;
}

std::optional<double> word_f1(std::string_view answer, std::string_view label) {
  const auto given = words_of(answer);
  const auto wanted = words_of(label);
  std::vector<std::string> common;
  std::ranges::set_intersection(given, wanted, std::back_inserter(common));
  return ratio(2 * common.size(), given.size() + wanted.size());
}

const std::map<std::string, Reward>& rewards() {
  static const std::map<std::string, Reward> kRewards{{"math", {find_final_answer, same_number}},
                                                      {"dapo", {find_answer_line, same_number, -1}},
                                                      {"deepscaler", {answer_after_thinking, same_number}},
                                                      {"f1", {whole_response, word_f1}},
                                                      {"exact", {whole_response, same_text}}};
  return kRewards;
}

}  // namespace

std::vector<std::string> builtin_reward_names() { return names_in(rewards()); }

bool gives_partial_credit(const std::string& name) {
  return rewards().contains(name) && rewards().at(name).compare == word_f1;
}

std::string right_response(const std::string& reward_name, const std::string& label) {
  if (rewards().at(reward_name).find == whole_response) return label;
  return formatted(R"(</think>{}Answer: \boxed{{{}}})", '\n', final_answer_of(label));
}

Grade grade(const std::string& reward_name, std::string_view response, const Json& label) {
  const Reward& reward = rewards().at(reward_name);
  const Found answer = reward.find(response);
  std::optional<double> best;
  std::vector<std::string> open_labels;
  for (const Json& option : label.is_array() ? label : Json::array({label})) {
    const std::string text = option.is_null() ? "" : std::string(trimmed(to_plain_text(option)));
    if (text.empty()) continue;
    const std::optional<double> score = answer ? reward.compare(*answer, text) : 0;
    if (!score) open_labels.emplace_back(final_answer_of(text));
    best = std::max(best.value_or(0), score.value_or(0));
  }
  if (best == 1) open_labels.clear();
  return {best ? reward.lowest + (*best * (1 - reward.lowest)) : 0, std::optional<std::string>(answer),
          std::move(open_labels)};
}

}  // namespace onefold
