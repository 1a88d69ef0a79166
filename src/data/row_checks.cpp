#include "data/row_checks.h"

#include "base/error.h"
#include "data/masks.h"
#include "data/row_images.h"

namespace onefold {
namespace {

// As in UltraFeedback, whose "messages" end with the chosen answer.
bool trains_the_chosen_answer(const Json& chosen, const Conversation& conversation) {
  const Json& last = chosen.is_array() && !chosen.empty() ? chosen.back() : chosen;
  const Json& text = last.is_object() ? field(last, has_key(last, "value") ? "value" : "content") : last;
  return conversation.trained.back() && conversation.messages.back()["content"] == text;
}

// Such as images, image_1 or videoPaths, but not image_id or audio_transcript.
bool is_media_key(const std::string& key) {
  static constexpr std::array kMedia{"image", "images", "img", "imgs", "video", "videos", "audio", "audios"};
  static constexpr std::array kForms{"url",   "urls", "path",  "paths", "file",
                                     "files", "list", "bytes", "base"};
  const std::vector<std::string> words = words_of_key(key);
  return is_among(key,
                  std::array{"rejected_images", "pixel_values", "multi_modal_data", "multi_modal_inputs"}) ||
         (!words.empty() && is_among(words[0], kMedia) && (words.size() == 1 || is_among(words[1], kForms)));
}

}  // namespace

void refuse_media(const Json& object, const std::string& where, bool is_row) {
  const bool has_images = is_row && (!is_blank(field(object, "image")) || !is_blank(field(object, "images")));
  for (const auto& [key, value] : object.items()) {
    if (!is_media_key(key) || is_blank(value) || (is_row && is_image_key(key))) continue;
    const bool names_an_image = is_among(key, std::array{"image_path", "image_url", "image_file"});
    // Beside the image itself, it only says where that came from.
    if (names_an_image && has_images) continue;
    if (names_an_image && is_row)
      refuse(R"({} has {}; rename the key to "image", or drop it to use the text alone)", where,
             to_text(key));
    if (field(object, "type") == "image")
      refuse(R"({} is a part of a message; write {{"role": "user", "content": [PARTS]}})", where);
    refuse(
        R"({} has {}, and only text and a row's "images" are read; drop the key to use the text alone, or pass --skip-bad-rows)",
        where, to_text(key));
  }
}

void refuse_weights(const Json& row, std::string_view kind, std::string_view remedy) {
  for (const auto& [key, value] : row.items()) {
    if (!is_mask_key(key) || is_blank(value) || as_flag(value) == true) continue;
    refuse("the row has {}, but every {} is trained alike; {}", to_text(key), kind, remedy);
  }
}

void refuse_preferences(Fields& row, const Conversation* conversation) {
  const bool is_chosen = conversation != nullptr && row.has("chosen") &&
                         trains_the_chosen_answer(row.read("chosen"), *conversation);
  for (const char* key : {"chosen", "chosen_messages", "chosen_response", "rejected", "rejected_messages",
                          "rejected_response"}) {
    if (is_chosen || is_blank(field(row.row(), key))) continue;
    refuse(
        R"(the row has "{}", so it is a preference pair; train it with onefold dpo or, for SFT, end it with the chosen answer and drop the key)",
        key);
  }
  if (conversation == nullptr) return;
  for (const char* key : {"label", "kto_tag"}) {
    // A number is more likely the answer that a reward is to compare with.
    const std::string value = lowercased(trimmed(to_plain_text(field(row.row(), key))));
    if (value != "false" && (value != "0" || key == std::string_view("label"))) continue;
    refuse(
        R"("{}" is false, which for KTO marks an answer to avoid; pass --skip-bad-rows to leave such rows out, )"
        "or drop the key to train them",
        key);
  }
}

}  // namespace onefold
