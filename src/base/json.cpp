#include "base/json.h"

#include "base/error.h"

namespace onefold {

bool nests_too_deeply(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kDeepestNesting; ++i) {
    const char symbol = text[i];
    if (symbol == '\\') ++i;
    if (symbol == '"') in_string = !in_string;
    if (in_string) continue;
    if (symbol == '{' || symbol == '[') ++depth;
    if (symbol == '}' || symbol == ']') --depth;
  }
  return depth > kDeepestNesting;
}

Json parse_json(std::string_view text, std::string_view source) {
  if (nests_too_deeply(text)) refuse("{} nests deeper than {} levels", source, kDeepestNesting);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    refuse("{} is not valid JSON: {}", source, reason_of(error));
  }
}

Json read_json_object(const fs::path& path) {
  constexpr int64_t kLargestFile = int64_t{256} << 20U;
  if (File(path, File::Mode::kRead).size() > kLargestFile)
    refuse("{} is larger than {}, so it is no config or index; check the path", path.string(),
           byte_size(kLargestFile));
  Json value = parse_json(read_file(path), path.string());
  if (!value.is_object())
    refuse("{} holds a JSON {}; it must hold an object", path.string(), value.type_name());
  return value;
}

void write_json(const fs::path& path, const Json& value) {
  File(path, File::Mode::kCreate).write(value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string as_valid_utf8(std::string_view bytes) { return Json::parse(to_text(bytes)); }

std::string to_plain_text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : to_text(value);
}

const Json& member(const Json& object, const std::string& key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

std::string reason_of(const Json::exception& error) {
  const std::string_view message = error.what();
  const size_t id_end = message.find("] ");
  constexpr size_t kLongest = 200;  // the message quotes the input, which may be huge
  return std::string(message.substr(id_end == std::string_view::npos ? 0 : id_end + 2, kLongest));
}

}  // namespace onefold
