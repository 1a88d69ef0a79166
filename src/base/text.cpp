#include "base/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <iterator>
#include <numeric>
#include <sstream>

#include <fmt/ranges.h>

namespace onefold {
namespace {

size_t edit_distance(std::string_view left, std::string_view right) {
  std::vector<size_t> row(right.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : left) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t substitution = diagonal + (letter == right[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({substitution, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string format_erased(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string gist_of(std::string_view message) {
  constexpr size_t kLongest = 600;
  for (const char* trace : {"Exception raised from", "\nAt:\n", "Traceback ("})
    message = message.substr(0, message.find(trace));
  message = trimmed(message.substr(0, kLongest));
  return message.empty() ? "it threw an error" : replaced(replaced(message, "\n\n", "\n"), "\n", " ");
}

std::string lowercased(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return result;
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

std::vector<std::string> split_words(std::string_view text) {
  std::istringstream stream{std::string(text)};
  return {std::istream_iterator<std::string>(stream), {}};
}

std::string joined(const std::vector<std::string>& parts, std::string_view separator) {
  return fmt::format("{}", fmt::join(parts, separator));
}

std::string without_credentials(std::string url) {
  const size_t host = url.find("://") == kNowhere ? 0 : url.find("://") + 3;
  // A password that was not escaped may hold any character, so with an @ in the query the host goes too.
  const size_t at = url.rfind('@');
  const size_t query = url.find_first_of("?#");
  if (at != kNowhere && at > query) return url.substr(0, host).append(kHidden);
  if (query != kNowhere) url.replace(query + 1, kNowhere, kHidden);
  return at == kNowhere || at < host ? url : url.replace(host, at - host, kHidden);
}

std::string counted(int64_t count, std::string_view noun) {
  return formatted("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string byte_size(int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return formatted("{:.{}f} {}", size, unit == 0 ? 0 : 1, kUnits.at(unit));
}

std::string shape_text(const std::vector<int64_t>& shape) { return fmt::format("{}", shape); }

std::string abridged(std::string_view text, size_t most_bytes) {
  if (text.size() <= most_bytes) return std::string(text);
  size_t head = most_bytes / 2;
  size_t tail = text.size() - head;
  while (head > 0 && is_continuation_byte(text[head])) --head;
  while (tail < text.size() && is_continuation_byte(text[tail])) ++tail;
  return formatted("{} [...] {}", text.substr(0, head), text.substr(tail));
}

std::string shell_word(const std::string& text) {
  const bool is_plain = !text.empty() && text.find_first_of(" \t\n'\"\\$`#&|;<>()[]{}*?!~") == kNowhere;
  return is_plain ? text : "'" + replaced(text, "'", R"('\'')") + "'";
}

std::string nearest(std::string_view word, const std::vector<std::string>& candidates) {
  constexpr size_t kLettersPerSlip = 4;
  constexpr size_t kMostSlips = 2;
  const auto distance = [&](const std::string& candidate) { return edit_distance(word, candidate); };
  std::vector<std::string> close;
  std::ranges::copy_if(candidates, std::back_inserter(close), [&](const std::string& candidate) {
    const bool is_part_of_it = (2 * word.size() > candidate.size() && candidate.find(word) != kNowhere) ||
                               candidate.ends_with(formatted("-{}", word));
    return is_part_of_it || distance(candidate) <= std::min(kMostSlips, (word.size() + 2) / kLettersPerSlip);
  });
  return close.empty() ? "" : *std::ranges::min_element(close, {}, distance);
}

}  // namespace onefold
