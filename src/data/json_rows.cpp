#include "data/json_rows.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "data/keys.h"

namespace onefold {
namespace {

constexpr size_t kLongestExactInteger = 18;  // characters
// An object keeps its keys in order, so the time to parse it grows with their square.
constexpr int kMostKeysInAnObject = 10'000;

// Under which a file may keep all of its rows.
constexpr std::array kWrapperKeys{"data", "rows", "records", "items", "examples", "train"};

// Text that arrives in parts, read a character at a time.
class Characters {
 public:
  explicit Characters(std::function<std::string()> next_part) : next_part_(std::move(next_part)) {}

  int peek(size_t ahead = 0) {
    while (at_ + ahead >= buffer_.size()) {
      if (!refill()) return EOF;
    }
    return static_cast<unsigned char>(buffer_[at_ + ahead]);
  }

  bool is_at(std::string_view text) {
    return peek() == static_cast<unsigned char>(text.front()) && peek(text.size() - 1) != EOF &&
           buffer_.compare(at_, text.size(), text) == 0;
  }
  bool is_at_any_of(std::string_view set) { return peek() != EOF && set.find(buffer_[at_]) != kNowhere; }
  bool is_at_line_end() { return peek() == EOF || peek() == '\n' || peek() == '\r'; }

  bool skip(std::string_view text) {
    if (!is_at(text)) return false;
    at_ += text.size();
    return true;
  }

  // After peek() has found one.
  char take() {
    const char taken = buffer_[at_++];
    if (taken == '\n' || (taken == '\r' && peek() != '\n')) ++line_;
    return taken;
  }

  int64_t line() const { return line_; }

 private:
  bool refill() {
    const std::string part = has_ended_ ? "" : next_part_();
    has_ended_ = part.empty();
    buffer_.erase(0, std::exchange(at_, 0));
    buffer_ += part;
    return !has_ended_;
  }

  std::function<std::string()> next_part_;
  std::string buffer_;
  size_t at_ = 0;
  int64_t line_ = 1;
  bool has_ended_ = false;
};

// Finds where each row ends, and on which line it starts, which the JSON library cannot tell.
class RowScanner {
 public:
  explicit RowScanner(std::function<std::string()> next_part) : input_(std::move(next_part)) {}

  // Passes over what is no part of any row: space, byte-order marks, comments and code fences.
  bool at_end() {
    while (true) {
      if (input_.is_at("//") || input_.is_at("```")) {
        while (!input_.is_at_line_end()) input_.take();
      } else if (input_.is_at_any_of(" \t\r\n")) {
        input_.take();
      } else if (!input_.skip("\xEF\xBB\xBF")) {
        return input_.peek() == EOF;
      }
    }
  }

  bool accept(std::string_view symbol) { return !at_end() && input_.skip(symbol); }
  int64_t line() const { return input_.line(); }

  Row next_row(std::string location, bool in_array) {
    row_ = {.location = std::move(location)};
    text_.clear();
    if (input_.peek() == '{' || in_array) {
      take_value(in_array);
    } else {
      while (!input_.is_at_line_end()) take();
    }
    if (!text_.starts_with('{')) row_.problem = "the row is not a JSON object";
    if (row_.problem.empty()) parse();
    return std::move(row_);
  }

 private:
  void append(char character) {
    if (std::ssize(text_) >= kLargestRowBytes) {
      refuse(
          "{}: the row is larger than {}; split it or give its images as paths, and save many rows as an "
          "array or one per line",
          row_.location, byte_size(kLargestRowBytes));
    }
    text_ += character;
  }
  char take() {
    append(input_.take());
    return text_.back();
  }

  void take_string() {
    take();
    while (!input_.is_at_line_end()) {
      const char taken = take();
      if (taken == '"') return;
      if (taken == '\\' && !input_.is_at_line_end()) take();
    }
  }

  void take_number() {
    const size_t start = text_.size();
    while (input_.is_at_any_of("0123456789+-.eE")) take();
    const std::string_view number = std::string_view(text_).substr(start);
    if (number.size() > kLongestExactInteger && number.find_first_not_of("0123456789", 1) == kNowhere &&
        !Json::parse(number, nullptr, false).is_number_integer()) {
      text_.insert(start, 1, '"') += '"';
    }
  }

  void take_symbol() {
    if (input_.is_at_any_of("}]")) {
      const size_t last = text_.find_last_not_of(" \t\r\n");
      if (last != kNowhere && text_[last] == ',') text_[last] = ' ';
      if (!keys_by_level_.empty()) keys_by_level_.pop_back();
    }
    const char symbol = take();
    if (symbol == '{' || symbol == '[') keys_by_level_.push_back(0);
    if (!row_.problem.empty() || keys_by_level_.empty()) return;
    if (std::ssize(keys_by_level_) > kDeepestNesting) {
      row_.problem = formatted("the row nests deeper than {} levels", kDeepestNesting);
    } else if (symbol == ':' && ++keys_by_level_.back() > kMostKeysInAnObject) {
      row_.problem = formatted("the row has an object of more than {} keys", kMostKeysInAnObject);
    }
  }

  bool has_just_opened_a_wrapper() const {
    std::string compact = text_;
    std::erase_if(compact,
                  [](char character) { return std::isspace(static_cast<unsigned char>(character)); });
    return keys_by_level_.size() == 2 && std::ranges::any_of(kWrapperKeys, [&](const char* key) {
             return compact.ends_with(formatted(R"("{}":[)", key));
           });
  }

  void take_value(bool in_array) {
    keys_by_level_.clear();
    while (input_.peek() != EOF) {
      // In JSON Lines, a cut-off row must not swallow the rows after it.
      if (!in_array && input_.is_at_line_end() && input_.peek(1) == '{') {
        if (!has_just_opened_a_wrapper()) return;
        in_array = true;
      }
      if (input_.peek() == '"') {
        take_string();
      } else if (input_.skip("NaN") || input_.skip("Infinity") || input_.skip("-Infinity")) {
        for (const char letter : std::string_view("null")) append(letter);
      } else if (input_.is_at_any_of("-0123456789")) {
        take_number();
      } else {
        take_symbol();
      }
      if (keys_by_level_.empty()) return;
    }
  }

  void parse() {
    try {
      row_.value = Json::parse(text_);
    } catch (const Json::exception& error) {
      // Replacing and dropping give the same text unless some bytes are no UTF-8.
      const bool is_utf8 = to_text(text_) == Json(text_).dump(-1, ' ', false, Json::error_handler_t::ignore);
      row_.problem =
          is_utf8 ? "the row is not valid JSON (" + replaced(reason_of(error), "at line 1, ", "at ") + ")"
                  : "the row is not UTF-8 (--data-encoding reads other encodings, such as gbk or cp1252)";
    }
  }

  Characters input_;
  Row row_;
  std::string text_;
  std::vector<int> keys_by_level_;
};

// The rows of a file that is just {"data": [ROWS]}, or the like. Null for any other row.
const Json& wrapped_rows(const Json& row) {
  static const Json kNone;
  const auto has = [&](const char* key) { return has_key(row, key); };
  if (std::ranges::any_of(kPromptKeys, has) || has("chosen")) return kNone;
  for (const char* key : kWrapperKeys) {
    const Json& rows = member(row, key);
    if (rows.is_array() && !rows.empty() && rows[0].is_object() && !has_key(rows[0], "role") &&
        !has_key(rows[0], "from")) {
      return rows;
    }
  }
  return kNone;
}

void read_lines(RowScanner& scanner, const std::string& source, const TakeRow& take) {
  for (bool is_first = true; !scanner.at_end(); is_first = false) {
    Row row = scanner.next_row(formatted("{} line {}", source, scanner.line()), /*in_array=*/false);
    scanner.accept(",");
    if (is_first && scanner.at_end() && !wrapped_rows(row.value).is_null()) {
      for (int64_t number = 1; const Json& inner : wrapped_rows(row.value)) {
        if (!take(parse_json_row(to_text(inner), formatted("{} row {}", source, number++)))) return;
      }
    } else if (!take(std::move(row))) {
      return;
    }
  }
}

void read_array(RowScanner& scanner, const std::string& source, const TakeRow& take) {
  while (!scanner.accept("]")) {
    if (scanner.at_end()) refuse("{} ends inside its JSON array; the file may be cut off", source);
    Row row = scanner.next_row(formatted("{} line {}", source, scanner.line()), /*in_array=*/true);
    const bool is_last = scanner.accept("]");
    if (!is_last && !scanner.accept(",")) {
      refuse("{}: {}; fix the file", row.location,
             row.problem.empty() ? "the row is followed by neither , nor ]" : row.problem);
    }
    if (is_last && !scanner.at_end()) break;
    if (!take(std::move(row)) || is_last) return;
  }
  if (!scanner.at_end()) {
    refuse("{} line {}: text follows the JSON array; keep to one array, or to one object per line", source,
           scanner.line());
  }
}

}  // namespace

void read_json_rows(const std::function<std::string()>& next_part, const std::string& source,
                    const TakeRow& take) {
  RowScanner scanner(next_part);
  (scanner.accept("[") ? read_array : read_lines)(scanner, source, take);
}

Row parse_json_row(std::string text, std::string location) {
  return RowScanner([&] { return std::exchange(text, ""); }).next_row(std::move(location), /*in_array=*/true);
}

}  // namespace onefold
