#pragma once

#include "base/shared_bytes.h"

namespace onefold {

// Decodes images, for several threads at once. It is the host's. Each call may throw BadRow.
class ImageCodec : public Interface {
 public:
  // The bytes behind an http, https or data URL.
  virtual std::string fetch(const std::string& url) = 0;
  // Its width and height, when it is upright. Damage anywhere in it is found.
  virtual std::pair<int64_t, int64_t> measure(const SharedBytes& encoded) = 0;
  // [height, width, 3] bytes of RGB.
  virtual std::string decode(const SharedBytes& encoded, int64_t width, int64_t height) = 0;
  // A data URL.
  virtual std::string thumbnail(const SharedBytes& encoded) = 0;
};

}  // namespace onefold
