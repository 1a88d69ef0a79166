#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/files.h"

namespace onefold {

// Ordered, because chat templates print a tool's keys as they come.
using Json = nlohmann::ordered_json;

// Copying and printing a value recurse.
constexpr int kDeepestNesting = 200;
bool nests_too_deeply(std::string_view text);

// Refuses text that is not JSON, or nests too deeply, naming `source`.
Json parse_json(std::string_view text, std::string_view source);
Json read_json_object(const fs::path& path);
void write_json(const fs::path& path, const Json& value);

// One line. Broken UTF-8 is replaced rather than thrown at.
std::string to_text(const Json& value);
// With U+FFFD for what is not UTF-8.
std::string as_valid_utf8(std::string_view bytes);
// A string as itself, anything else as JSON.
std::string to_plain_text(const Json& value);

// The member, or null where it is absent or `object` is no object.
const Json& member(const Json& object, const std::string& key);

template <typename T>
T member_or(const Json& object, const std::string& key, const T& fallback) {
  const Json& value = member(object, key);
  return value.is_null() ? fallback : value.get<T>();
}

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// The library's message without its exception id.
std::string reason_of(const Json::exception& error);

}  // namespace onefold
