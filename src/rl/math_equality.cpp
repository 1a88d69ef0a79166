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

bool is_letter(char symbol) { return std::isalpha(static_cast<unsigned char>(symbol)) != 0; }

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

// \left( loses its command; \leftarrow is another one.
void remove_command(std::string& text, std::string_view command) {
  for (size_t at = text.find(command); at != std::string::npos; at = text.find(command, at + 1)) {
    if (!is_letter(text[at + command.size()])) text.erase(at, command.size());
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
  remove_command(text, "\\left");
  remove_command(text, "\\right");
  text = without_spaces(text);
  text = replaced(text, "**.", ".");
  text.erase(text.find_last_not_of('*') + 1).erase(0, text.find_first_not_of('*'));  // bold type
  if (text.ends_with('.') && !text.ends_with("..")) text.pop_back();
  return text;
}

bool names_a_variable(std::string_view text) {
  return text.size() > 2 && text[1] == '=' && is_letter(text[0]);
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
  const bool is_list =
      left.find(", ") != std::string_view::npos || right.find(", ") != std::string_view::npos;
  const auto number = is_list ? std::nullopt : ExactNumber::parse(first);
  return first == second || (number && number == ExactNumber::parse(second));
}

}  // namespace onefold
