#include "data/keys.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {

bool is_same_key(std::string_view left, std::string_view right) {
  const auto next_letter = [](std::string_view& text) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t_-"), text.size()));
    if (text.empty()) return EOF;
    const int letter = std::tolower(static_cast<unsigned char>(text.front()));
    text.remove_prefix(1);
    return letter;
  };
  while (!left.empty() || !right.empty()) {
    if (next_letter(left) != next_letter(right)) return false;
  }
  return true;
}

std::vector<std::string> words_of_key(std::string_view key) {
  std::string spaced;
  for (unsigned char last = 0; const unsigned char letter : key) {
    if (std::isupper(letter) != 0 && std::islower(last) != 0) spaced += ' ';
    spaced += std::isalpha(letter) != 0 ? static_cast<char>(letter) : ' ';
    last = letter;
  }
  return split_words(lowercased(spaced));
}

bool is_among(std::string_view key, std::span<const char* const> keys) {
  return std::ranges::any_of(keys, [&](const char* other) { return is_same_key(key, other); });
}

const Json& field(const Json& object, const std::string& key) {
  if (!object.is_object() || object.contains(key)) return member(object, key);
  const std::string* spelling = nullptr;
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>()) {
    if (!is_same_key(name, key)) continue;
    if (spelling != nullptr) reject_row(R"(both "{}" and "{}" could be "{}")", *spelling, name, key);
    spelling = &name;
  }
  return member(object, spelling == nullptr ? key : *spelling);
}

bool has_key(const Json& object, std::string_view key) {
  return object.is_object() &&
         std::ranges::any_of(object.get_ref<const Json::object_t&>(),
                             [&](const auto& item) { return is_same_key(item.first, key); });
}

const Json& field_at(const Json& object, const std::string& path) {
  const size_t dot = path.find('.');
  if (dot == kNowhere || has_key(object, path)) return field(object, path);
  return field_at(field(object, path.substr(0, dot)), path.substr(dot + 1));
}

std::string first_present(const Json& object, std::span<const char* const> paths) {
  const auto found =
      std::ranges::find_if(paths, [&](const char* path) { return !field_at(object, path).is_null(); });
  return found == paths.end() ? "" : *found;
}

std::string key_list(const Json& object) {
  constexpr size_t kMostKeys = 20;
  std::vector<std::string> keys;
  for (const auto& item : object.items()) {
    if (keys.size() == kMostKeys) return joined(keys, ", ") + " and more";
    keys.push_back(to_text(item.key()));
  }
  return keys.empty() ? "no keys" : joined(keys, ", ");
}

bool is_blank(const Json& value) {
  if (!value.is_string()) return value.empty();
  const std::string_view text = trimmed(value.get_ref<const std::string&>());
  return text.empty() || text == "[]" || text == "{}";
}

const Json& Fields::read(const std::string& path) {
  read_.push_back(has_key(row_, path) ? path : path.substr(0, path.find('.')));
  return field_at(row_, path);
}

std::vector<std::string> Fields::unread() const {
  std::vector<std::string> keys;
  for (const auto& item : row_.items()) {
    const auto is_this = [&](const std::string& key) { return is_same_key(key, item.key()); };
    if (!is_blank(item.value()) && std::ranges::none_of(read_, is_this)) keys.push_back(item.key());
  }
  return keys;
}

}  // namespace onefold
