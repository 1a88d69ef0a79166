#include "base/json.h"

#include "base/error.h"

namespace onefold {

Json parse_json(std::string_view text, std::string_view source) {
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    refuse("{} is not valid JSON: {}", source, reason_of(error));
  }
}

Json read_json_object(const fs::path& path) {
  Json value = parse_json(read_file(path), path.string());
  if (!value.is_object())
    refuse("{} holds a JSON {}; it must hold an object", path.string(), value.type_name());
  return value;
}

void write_json(const fs::path& path, const Json& value) {
  File(path, File::Mode::kCreate).write(value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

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
