#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>

namespace onefold {

std::string format_erased(fmt::string_view pattern, fmt::format_args args);

// fmt::format with its machinery compiled once, which saves seconds in every other file.
template <typename... Args>
std::string formatted(fmt::format_string<const Args&...> pattern, const Args&... args) {
  return format_erased(pattern, fmt::make_format_args(args...));
}

constexpr size_t kNowhere = std::string_view::npos;

// In UTF-8, any byte of a character but its first.
constexpr bool is_continuation_byte(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

std::string_view trimmed(std::string_view text);
// An exception's message on one line, without any stack trace and cut to a readable length.
std::string gist_of(std::string_view message);
std::string lowercased(std::string_view text);
std::string replaced(std::string_view text, std::string_view from, std::string_view to);
std::vector<std::string> split_words(std::string_view text);
std::string joined(const std::vector<std::string>& parts, std::string_view separator);

std::vector<std::string> names_in(const auto& by_name) {
  std::vector<std::string> names;
  names.reserve(by_name.size());
  for (const auto& entry : by_name) names.push_back(entry.first);
  return names;
}

constexpr std::string_view kHidden = "<hidden>";
// A URL with that mark for its user, its password and its query.
std::string without_credentials(std::string url);

// "1 row", "3 rows".
std::string counted(int64_t count, std::string_view noun);
// "1.5 GiB".
std::string byte_size(int64_t bytes);
// "[2, 3]".
std::string shape_text(const std::vector<int64_t>& shape);

// At most so many bytes of it, from both its ends.
std::string abridged(std::string_view text, size_t most_bytes);
// Quoted where a shell would not read it as it is.
std::string shell_word(const std::string& text);

// The candidate of which `word` may be a slip or a part. Empty if there is none.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace onefold
