#include "rl/math_equality.h"

#include <array>
#include <cctype>

#include "base/text.h"
#include "rl/exact_number.h"

namespace onefold {
namespace {

// Longer answers are compared as they stand.
constexpr size_t kLongestNormalized = 1000;

using Respelling = std::pair<std::string_view, std::string_view>;
constexpr auto kRespellings = std::to_array<Respelling>({{"\\dfrac", "\\frac"},
                                                         {"\\tfrac", "\\frac"},
                                                         {"\\left", ""},
                                                         {"\\right", ""},
                                                         {"\\displaystyle", ""},
                                                         {"\\!", ""},
                                                         {"\\,", ""},
                                                         {"\\;", " "},
                                                         {"\\ ", " "},
                                                         {"{,}", ","},
                                                         {"\\$", ""},
                                                         {"$", ""},
                                                         {"\\%", ""},
                                                         {"%", ""},
                                                         {"\\(", ""},
                                                         {"\\)", ""},
                                                         {"\\[", ""},
                                                         {"\\]", ""},
                                                         {"^{\\circ}", ""},
                                                         {"^\\circ", ""},
                                                         {"°", ""},
                                                         {"−", "-"}});
constexpr std::array<std::string_view, 6> kWrappers{"\\text{",   "\\textbf{", "\\mathrm{",
                                                    "\\mathbf{", "\\mbox{",   "\\boxed{"};

bool is_digit(char symbol) { return symbol >= '0' && symbol <= '9'; }

void unwrap(std::string& text, std::string_view wrapper) {
  for (size_t at = text.find(wrapper); at != std::string::npos; at = text.find(wrapper, at)) {
    text.erase(at, wrapper.size());
    int depth = 1;
    for (size_t i = at; i < text.size() && depth > 0; ++i) {
      if (text[i] == '{') ++depth;
      if (text[i] == '}' && --depth == 0) text.erase(i, 1);
    }
  }
}

// A space between digits stays: "1 2" is not twelve.
std::string without_spaces(std::string_view text) {
  std::string result;
  bool after_space = false;
  for (const char symbol : text) {
    const bool is_space = std::isspace(static_cast<unsigned char>(symbol)) != 0;
    if (after_space && is_digit(symbol) && !result.empty() && is_digit(result.back())) result += ' ';
    if (!is_space) result += symbol;
    after_space = is_space;
  }
  return result;
}

std::string normalized(std::string_view answer) {
  std::string text(answer);
  for (const auto& [from, to] : kRespellings) text = replaced(text, from, to);
  for (const std::string_view wrapper : kWrappers) unwrap(text, wrapper);
  text = without_spaces(text);
  // Bold type and a full stop.
  text.erase(text.find_last_not_of(".*") + 1);
  return text.erase(0, text.find_first_not_of('*'));
}

bool names_a_variable(std::string_view text) {
  return text.size() > 2 && text[1] == '=' && std::isalpha(static_cast<unsigned char>(text[0])) != 0;
}

}  // namespace

bool same_math_answer(std::string_view left, std::string_view right) {
  if (left.size() > kLongestNormalized || right.size() > kLongestNormalized) return left == right;
  std::string first = normalized(left);
  std::string second = normalized(right);
  // "x = 5" answers "5", but not "y = 5".
  if (names_a_variable(first) != names_a_variable(second))
    (names_a_variable(first) ? first : second).erase(0, 2);
  if (first.empty() || second.empty()) return false;
  const auto number = ExactNumber::parse(first);
  return first == second || (number && number == ExactNumber::parse(second));
}

}  // namespace onefold
