#include "data/image_reader.h"

#include <cmath>

#include "base/error.h"
#include "data/keys.h"

namespace onefold {
namespace {

constexpr int64_t kLargestImageFile = int64_t{256} << 20U;
constexpr int64_t kLargestAspectRatio = 200;
constexpr size_t kSizesKept = 4096;

// Of datasets, verl, TRL, OpenAI and transformers. Stored bytes come first, since their path is only a name.
std::string name_in(const Json& source) {
  if (source.is_string()) return source;
  for (const char* key : {"min_pixels", "max_pixels", "resized_width", "resized_height"}) {
    if (!field(source, key).is_null())
      reject_row(R"(has its own "{}", and only --min-pixels and --max-pixels set a size)", key);
  }
  for (const char* key : {"bytes", "base64", "image", "image_url", "url", "path"}) {
    if (!is_blank(field(source, key))) return name_in(field(source, key));
  }
  reject_row("is neither a path nor an image's bytes");
}

}  // namespace

std::pair<int64_t, int64_t> ImageRules::grid_of(int64_t width, int64_t height) const {
  const auto side = static_cast<double>(token_side);
  const auto grid = [&](const auto& tokens_along) {
    return std::pair<int64_t, int64_t>(std::llround(tokens_along(static_cast<double>(height))),
                                       std::llround(tokens_along(static_cast<double>(width))));
  };
  // Halves go to the even number, as in Python.
  const auto nearest = grid([&](double length) { return std::nearbyint(length / side); });
  const int64_t pixels = nearest.first * nearest.second * token_side * token_side;
  if (pixels > max_pixels) {
    const double shrink = std::sqrt(ratio(width * height, max_pixels));
    return grid([&](double length) { return std::max(1.0, std::floor(length / shrink / side)); });
  }
  if (pixels >= min_pixels) return nearest;
  const double growth = std::sqrt(ratio(min_pixels, width * height));
  return grid([&](double length) { return std::ceil(length * growth / side); });
}

bool is_embedded_image(std::string_view text) {
  // How JPEG, PNG, WebP, GIF, BMP, TIFF and PPM begin. A path is never so long.
  constexpr std::array kStarts{"/9j/4", "iVBORw0KGg", "UklGR", "R0lGOD", "Qk", "SUkqA", "TU0AK", "UDYK"};
  constexpr size_t kShortest = 40;
  return text.starts_with("data:image/") ||
         (text.size() > kShortest && text.find_first_of(". ") == kNowhere &&
          std::ranges::any_of(kStarts, [&](const char* start) { return text.starts_with(start); }));
}

Image ImageReader::locate(const std::string& name, const std::optional<fs::path>& folder) const {
  const bool is_url =
      lowercased(name.substr(0, 8)).starts_with("http://") || lowercased(name.substr(0, 8)) == "https://";
  if (is_url && !rules_.allows_urls)
    refuse("is a URL, and none is fetched by default; pass --allow-image-urls");
  if (is_url && folder) looked_at_[name] = "a URL";
  if (is_url || name.starts_with("data:")) return {.bytes = SharedBytes(codec_().fetch(name))};
  if (is_embedded_image(name)) return {.bytes = SharedBytes(codec_().fetch("data:;base64," + name))};
  if (!folder) refuse("is no data URL, and a server reads no file; send data:image/png;base64,...");

  const fs::path given = name.starts_with("file://") ? name.substr(std::string_view("file://").size()) : name;
  std::error_code ignored;
  const fs::path path = fs::exists(*folder / given, ignored) || !fs::exists(given, ignored)
                            ? *folder / given
                            : fs::absolute(given);
  for (const fs::path& place : {*folder / given, fs::absolute(given)}) looked_at_[place] = stamp_of(place);
  if (!fs::is_regular_file(path, ignored))
    reject_row("is no file ({:.200}){}", name,
               given.is_absolute() ? "" : " beside the data or in the working folder");
  if (std::cmp_greater(fs::file_size(path), kLargestImageFile))
    reject_row("is larger than {} ({})", byte_size(kLargestImageFile), path.string());
  return {.path = path, .stamp = stamp_of(path)};
}

Image ImageReader::read(const ImageSource& source, const std::optional<fs::path>& folder) const {
  looked_at_.clear();
  Image image;
  const auto explained = [&](const Refusal& error) {
    return formatted("{}{} {}", source.where, image.path.empty() ? "" : " (" + image.path + ")",
                     error.what());
  };
  try {
    if (!rules_.obstacle.empty()) refuse("is an image, and {}", rules_.obstacle);
    image = locate(name_in(source.value), folder);
    const SharedBytes bytes = encoded_bytes(image);
    image.digest = hash_of(bytes.view());
    if (sizes_.size() >= kSizesKept) sizes_.clear();
    if (!sizes_.contains(image.digest)) sizes_.emplace(image.digest, codec_().measure(bytes));
    const auto [width, height] = sizes_.at(image.digest);
    if (std::max(width, height) > kLargestAspectRatio * std::min(width, height))
      reject_row("is {} x {} pixels, and one side may be at most {} times the other", width, height,
                 kLargestAspectRatio);
    std::tie(image.rows, image.columns) = rules_.grid_of(width, height);
  } catch (const BadRow& error) {
    unread_.merge(looked_at_);
    throw BadRow(explained(error));
  } catch (const Refusal& error) {
    throw Refusal(explained(error));
  }
  image.token_side = rules_.token_side;
  image.placeholder = rules_.placeholder;
  return image;
}

SharedBytes encoded_bytes(const Image& image) {
  return image.path.empty() ? image.bytes : SharedBytes(read_file(image.path));
}

}  // namespace onefold
