#pragma once

#include <map>

#include "data/rows.h"

namespace onefold {

enum class BadRows : uint8_t { kRefuse, kRefuseAndOfferSkip, kSkip };

struct RowCount {
  static auto fields(auto& self) {
    return std::tie(self.rows, self.warnings, self.unused_keys, self.unread_images, self.largest_image,
                    self.an_image_file, self.placeholders);
  }

  int64_t rows = 0;                   // the bad ones too
  std::vector<std::string> warnings;  // one for each reason for which rows were skipped
  std::vector<std::string> unused_keys;
  std::map<std::string, std::string> unread_images;  // see ImageReader::unread()
  int64_t largest_image = 0;                         // in tokens
  std::string an_image_file;
  std::map<std::string, int64_t> placeholders;  // the rows in which each {{name}} is left
};

// Calls `use` with each row and its index. A Refusal from it marks the row as bad, and gains the row's
// location.
RowCount for_each_row(const Rows& rows, BadRows policy, const std::function<void(const Row&, int64_t)>& use);

}  // namespace onefold
