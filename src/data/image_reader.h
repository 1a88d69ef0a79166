#pragma once

#include <functional>
#include <map>

#include "base/files.h"
#include "base/json.h"
#include "data/image.h"
#include "data/image_codec.h"

namespace onefold {

// How a model's images become tokens.
struct ImageRules {
  // In tokens: the rows and columns of Qwen's smart_resize.
  std::pair<int64_t, int64_t> grid_of(int64_t width, int64_t height) const;
  int64_t most_tokens() const { return std::max<int64_t>(1, max_pixels / (token_side * token_side)); }

  int64_t token_side = 0;  // in pixels
  int64_t min_pixels = 0;
  int64_t max_pixels = 0;
  TokenId placeholder = 0;
  bool allows_urls = false;
  std::string obstacle;  // why the model takes no image, if it takes none
};

// An image as a row or a request names it.
struct ImageSource {
  Json value;  // null for a part that only holds the place of one
  std::string where;
};

// Whether the text is an image itself, in base64.
bool is_embedded_image(std::string_view text);

// Finds, checks and measures images.
class ImageReader {
 public:
  ImageReader(ImageRules rules, std::function<ImageCodec&()> codec)
      : rules_(std::move(rules)), codec_(std::move(codec)) {}

  const ImageRules& rules() const { return rules_; }
  // A path is looked for in `folder`, and then in the working one. With no folder, no file is read.
  Image read(const ImageSource& source, const std::optional<fs::path>& folder) const;
  // The files and URLs that have given no image, with the stamps that they had.
  const std::map<std::string, std::string>& unread() const { return unread_; }

 private:
  Image locate(const std::string& name, const std::optional<fs::path>& folder) const;

  ImageRules rules_;
  std::function<ImageCodec&()> codec_;
  // The latest sizes, by digest. Rows often repeat an image.
  mutable std::map<uint64_t, std::pair<int64_t, int64_t>> sizes_;
  mutable std::map<std::string, std::string> looked_at_;  // for the latest image
  mutable std::map<std::string, std::string> unread_;
};

// Its own, or those of its file.
SharedBytes encoded_bytes(const Image& image);

}  // namespace onefold
