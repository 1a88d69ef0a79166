#include "data/placeholders.h"

#include <algorithm>

#include "base/text.h"

namespace onefold {
namespace {

// In UTF-8 the usual Chinese characters, U+4000 to U+9FFF, start with these bytes.
bool has_chinese(std::string_view text) {
  return std::ranges::any_of(text, [](unsigned char byte) { return byte >= 0xE4 && byte <= 0xE9; });
}

void replace_in(Json& value, std::string_view placeholder, const std::string& replacement) {
  if (value.is_structured()) {
    for (Json& part : value) replace_in(part, placeholder, replacement);
  } else if (value.is_string()) {
    auto& text = value.get_ref<std::string&>();
    const std::string searched = lowercased(text);
    // From the end, so that the earlier places stay where they are.
    for (size_t at = searched.rfind(placeholder); at != std::string::npos;
         at = at == 0 ? std::string::npos : searched.rfind(placeholder, at - 1)) {
      text.replace(at, placeholder.size(), replacement);
    }
  }
}

void find_in(const Json& value, std::set<std::string>& found) {
  if (value.is_structured()) {
    for (const Json& part : value) find_in(part, found);
  } else if (value.is_string() && value.get_ref<const std::string&>().find("{{") != kNowhere) {
    const std::string text = lowercased(value.get_ref<const std::string&>());
    for (const std::string name : {"name", "author"}) {
      if (text.find("{{" + name + "}}") != kNowhere) found.insert(name);
    }
  }
}

}  // namespace

std::set<std::string> placeholders_in(const Json& row) {
  std::set<std::string> found;
  find_in(row, found);
  return found;
}

void Placeholders::fill(Json& row) const {
  const bool is_chinese = (name.size() > 1 || author.size() > 1) && has_chinese(to_text(row));
  if (!name.empty()) replace_in(row, "{{name}}", is_chinese ? name.front() : name.back());
  if (!author.empty()) replace_in(row, "{{author}}", is_chinese ? author.front() : author.back());
}

}  // namespace onefold
