#include "data/image.h"

#include <algorithm>

#include "base/error.h"
#include "base/files.h"

namespace onefold {

Images images_in(std::span<const TokenId> tokens, std::span<const Image> known) {
  Images found;
  for (int64_t at = 0; at < std::ssize(tokens); ++at) {
    if (!is_mark(tokens[at])) continue;
    const auto image = std::ranges::find_if(known, [&](const Image& candidate) {
      int64_t same = 0;
      while (same < candidate.tokens() && at + same < std::ssize(tokens) &&
             tokens[at + same] == candidate.mark(same))
        ++same;
      return same == candidate.tokens();
    });
    if (image == known.end()) fail("a sample has the tokens of an image that none of its prompts has");
    found.emplace_back(*image).first_token = at;
    at += image->tokens() - 1;
  }
  return found;
}

TokenIds plain_ids(std::span<const TokenId> tokens, std::span<const Image> images) {
  TokenIds ids(tokens.begin(), tokens.end());
  if (!images.empty()) std::ranges::replace_if(ids, is_mark, images.front().placeholder);
  return ids;
}

int64_t common_prefix_length(std::span<const TokenId> left, std::span<const TokenId> right) {
  auto end = std::ranges::mismatch(left, right).in1;
  while (end != left.begin() && end != left.end() && is_mark(*end) && is_mark(*std::prev(end))) --end;
  return end - left.begin();
}

std::string stamp_of(const std::string& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  return error ? "" : formatted("{} {}", size, fs::last_write_time(path, error).time_since_epoch().count());
}

}  // namespace onefold
