#include "data/row_images.h"

#include "base/error.h"

namespace onefold {
namespace {

constexpr std::array kImageKeys{"images", "image"};

std::vector<ImageSource> listed_sources(Fields& row, const ImageReader& reader) {
  std::vector<ImageSource> sources;
  for (const char* key : kImageKeys) {
    const Json& given = row.read(key);
    if (is_blank(given) || (given.is_object() && std::ranges::all_of(given, &Json::is_null))) continue;
    if (!reader.rules().obstacle.empty()) {
      refuse(R"(the row has "{}", and {}; drop the key to use the text alone, or pass --skip-bad-rows)", key,
             reader.rules().obstacle);
    }
    if (!sources.empty()) reject_row(R"(the row has both "images" and "image")");
    const bool is_text_of_a_list = is_wrapped_list(given) && trimmed(given.get<std::string>()).ends_with(']');
    const Json list = is_text_of_a_list ? unwrapped(given, key) : given;
    if (!list.is_array()) return {{list, key}};
    for (const Json& source : list) sources.push_back({source, formatted("{}[{}]", key, sources.size())});
  }
  return sources;
}

// In a row that names no image, the same letters may well be markup that the text speaks of.
bool looks_like_a_tag(const Json& message) {
  const std::string_view text = trimmed(message["content"].get_ref<const std::string&>());
  return message["role"] == "user" && (text.starts_with(kImageTag) || text.ends_with(kImageTag));
}

// ms-swift fills these in, and here they would be trained as they are spelled.
void refuse_swifts_markup(const Fields& row, const Conversation& conversation) {
  for (const Json& message : conversation.messages) {
    const auto has = [&](const char* text) {
      return message["content"].get_ref<const std::string&>().find(text) != kNowhere;
    };
    if (row.has("objects") && (has("<bbox>") || has("<ref-object>")))
      refuse(
          R"("objects" are not read; write each box and name into the text, as the model is to give them)");
    if (message["role"] == "user" && has("<img>") && has("</img>"))
      refuse(R"(<img>PATH</img> is not read; write {} there, and list the path under "images")", kImageTag);
  }
}

// TRL's rows have no tags, and it puts their images before the first question. The other stacks' have them.
void add_trls_tags(const Fields& row, size_t count, Conversation& conversation) {
  const auto has = [&](const char* key) { return row.has(key); };
  if (has("images") && !has("prompt") &&
      std::ranges::any_of(std::array{"messages", "conversations", "instruction", "query"}, has))
    return;
  for (Json& message : conversation.messages) {
    if (message["role"] != "user") continue;
    for (; count > 0; --count) message["content"].get_ref<std::string&>().insert(0, kImageTag);
  }
}

}  // namespace

bool is_image_key(std::string_view key) { return is_among(key, kImageKeys); }

Images listed_images(Fields& row, const ImageReader& reader) {
  Images images;
  for (const ImageSource& source : listed_sources(row, reader))
    images.push_back(reader.read(source, row.folder()));
  return images;
}

void add_images(Fields& row, const ImageReader& reader, Conversation& conversation) {
  std::vector<ImageSource> sources = listed_sources(row, reader);
  if (reader.rules().obstacle.empty()) refuse_swifts_markup(row, conversation);
  const std::vector<ImageSource>& parts = conversation.image_parts;
  const bool expects_images =
      has_key(row.row(), "images") || std::ranges::any_of(conversation.messages, looks_like_a_tag);
  if (sources.empty() && parts.empty() && !(expects_images && reader.rules().obstacle.empty())) return;

  if (sources.empty()) {
    sources = parts;
  } else if (std::ranges::any_of(parts, [](const ImageSource& part) { return !part.value.is_null(); })) {
    reject_row(R"(the row has images both in its messages and under a key of their own)");
  } else if (count_image_tags(conversation.messages) == 0) {
    add_trls_tags(row, sources.size(), conversation);
  }
  if (reader.rules().obstacle.empty())
    std::erase_if(sources, [](const ImageSource& source) { return source.value.is_null(); });
  if (count_image_tags(conversation.messages) != std::ssize(sources)) {
    reject_row("the row has {} and {} (each image needs one {}, or one part of the type image)",
               counted(std::ssize(sources), "image"),
               counted(count_image_tags(conversation.messages), "placeholder"), kImageTag);
  }
  for (const ImageSource& source : sources) conversation.images.push_back(reader.read(source, row.folder()));
}

void refuse_unread_images(const Fields& row) {
  for (const std::string& key : row.unread()) {
    if (is_image_key(key) && !is_blank(row.row()[key]))
      refuse(
          R"(the row has {}, which only a conversation or ready ids can hold; write it as "messages", or drop the key)",
          to_text(key));
  }
}

Json without_embedded_images(Json row) {
  if (row.is_string() && is_embedded_image(row.get_ref<const std::string&>()))
    return formatted("embedded image {:016x}", hash_of(row.get_ref<const std::string&>()));
  if (row.is_structured()) {
    for (Json& part : row) part = without_embedded_images(std::move(part));
  }
  return row;
}

}  // namespace onefold
