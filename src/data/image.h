#pragma once

#include <span>
#include <tuple>
#include <vector>

#include "base/numbers.h"
#include "base/random.h"
#include "base/shared_bytes.h"

namespace onefold {

// An image of a sequence, still encoded. Its tokens there are marks: negative numbers that follow from its
// content. So whatever compares tokens tells two images apart, and a sampled placeholder is no image.
struct Image {
  static auto fields(auto& self) {
    return std::tie(self.digest, self.rows, self.columns, self.token_side, self.placeholder, self.first_token,
                    self.path, self.stamp, self.bytes);
  }

  int64_t tokens() const { return rows * columns; }
  int64_t end_token() const { return first_token + tokens(); }
  // The same wherever the model sees the same pixels.
  RandomKey key() const { return RandomKey(static_cast<int64_t>(digest)) / rows / columns; }
  TokenId mark(int64_t token) const { return (key() / token).bits32() | std::numeric_limits<TokenId>::min(); }

  uint64_t digest = 0;  // of the file's bytes
  // Once it is resized: in tokens, and a token's in pixels.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t token_side = 0;
  TokenId placeholder = 0;  // the id that other programs have for each of its tokens
  int64_t first_token = 0;
  // A file and its stamp, or else its bytes.
  std::string path;
  std::string stamp;
  SharedBytes bytes;
};

using Images = std::vector<Image>;

// Where a message has an image.
constexpr std::string_view kImageTag = "<image>";

inline bool is_mark(TokenId token) { return token < 0; }

// Those of `known` that the tokens hold, in their order, each with its place.
Images images_in(std::span<const TokenId> tokens, std::span<const Image> known);
// With placeholders for marks, as users see them.
TokenIds plain_ids(std::span<const TokenId> tokens, std::span<const Image> images);
// It never ends within an image, so one mark that is the same by chance is not enough.
int64_t common_prefix_length(std::span<const TokenId> left, std::span<const TokenId> right);

// Changes when the file is written. Empty if it is not there.
std::string stamp_of(const std::string& path);

}  // namespace onefold
