#include "data/json_rows.h"

#include <algorithm>

#include "base/error.h"
#include "base/stop_signal.h"

namespace onefold {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr size_t kLongestExactInteger = 18;  // characters
constexpr int kDeepestNesting = 200;

// Finds where each row ends, and on which line it starts, which the JSON library cannot tell.
class RowScanner {
 public:
  explicit RowScanner(std::string_view text) : rest_(text) {}

  bool at_end() {
    take(rest_.find_first_not_of(" \t\r\n"));
    return rest_.empty();
  }

  bool accept(char symbol) {
    if (at_end() || rest_.front() != symbol) return false;
    take(1);
    return true;
  }

  int64_t line() const { return line_; }

  Row next_row(const std::string& source, bool in_array) {
    throw_if_stop_requested();
    Row row{.location = formatted("{} line {}", source, line_)};
    int deepest = 0;
    const std::string text = rest_.starts_with('{') || in_array ? take_value(in_array, deepest)
                                                                : std::string(take(rest_.find('\n')));
    if (!text.starts_with('{')) {
      row.problem = "the row is not a JSON object";
    } else if (deepest > kDeepestNesting) {
      row.problem = formatted("the row nests deeper than {} levels", kDeepestNesting);
    } else {
      try {
        row.value = Json::parse(text);
      } catch (const Json::exception& error) {
        row.problem = "the row is not valid JSON (" + replaced(reason_of(error), "at line 1, ", "at ") + ")";
      }
    }
    return row;
  }

 private:
  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += std::ranges::count(taken, '\n');
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view take_string() {
    size_t end = 1;
    while (end < rest_.size() && rest_[end] != '"' && rest_[end] != '\n') end += rest_[end] == '\\' ? 2 : 1;
    return take(end < rest_.size() && rest_[end] == '"' ? end + 1 : end);
  }

  std::string take_number() {
    const std::string number(take(rest_.find_first_not_of("0123456789+-.eE")));
    const bool is_integer = number.find_first_not_of("0123456789", 1) == std::string::npos;
    return is_integer && number.size() > kLongestExactInteger &&
                   !Json::parse(number, nullptr, false).is_number_integer()
               ? '"' + number + '"'
               : number;
  }

  std::string take_value(bool in_array, int& deepest) {
    std::string text;
    int depth = 0;
    // In JSON Lines, a cut-off row must not swallow the rows after it.
    while (!rest_.empty() && (in_array || !rest_.starts_with("\n{"))) {
      const char next = rest_.front();
      if (next == '"') {
        text += take_string();
      } else if (next == '-' || (next >= '0' && next <= '9')) {
        text += take_number();
      } else {
        text += take(1);
        if (next == '{' || next == '[') deepest = std::max(deepest, ++depth);
        if (next == '}' || next == ']') --depth;
      }
      if (depth <= 0) break;
    }
    return text;
  }

  std::string_view rest_;
  int64_t line_ = 1;
};

}  // namespace

std::vector<Row> parse_json_rows(std::string_view text, const std::string& source) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  if (text.substr(0, 4).find('\0') != std::string_view::npos) {
    refuse("{} is not UTF-8 text; save it as UTF-8 JSON or JSON Lines", source);
  }
  RowScanner scanner(text);
  std::vector<Row> rows;
  if (!scanner.accept('[')) {
    while (!scanner.at_end()) rows.push_back(scanner.next_row(source, /*in_array=*/false));
    return rows;
  }
  while (!scanner.accept(']')) {
    if (scanner.at_end()) refuse("{} ends inside its JSON array; the file may be cut off", source);
    rows.push_back(scanner.next_row(source, /*in_array=*/true));
    if (scanner.accept(',')) continue;
    if (scanner.accept(']')) break;
    refuse("{}: {}; fix the file", rows.back().location,
           rows.back().problem.empty() ? "the row is followed by neither , nor ]" : rows.back().problem);
  }
  if (!scanner.at_end()) {
    refuse("{} line {}: text follows the JSON array; keep to one array, or to one object a line", source,
           scanner.line());
  }
  return rows;
}

}  // namespace onefold
