#pragma once

#include <optional>

#include "data/keys.h"
#include "data/message.h"

namespace onefold {

// A row of any chat format, in the one form that chat templates read.
struct Conversation {
  // Starts with the row's "system" and "history", and takes its "tools" and "chat_template_kwargs".
  explicit Conversation(Fields& row);
  // Of messages that are already in that form. None is trained.
  Conversation(Json given, Json variables, Images shown = {})
      : messages(std::move(given)),
        trained(size(), false),
        template_variables(std::move(variables)),
        images(std::move(shown)) {}

  // Adds a row's `key`: text as one turn of `role`, or a list of messages.
  void add(const Json& value, const std::string& key, const std::string& role);
  void add_text(const std::string& role, const std::string& text);
  // The same as the user's, with Alpaca's "input" and Dolly's "context" after the text.
  void add_question(Fields& row, const std::string& key);
  void add_default_system(const std::string& text);
  void keep_first(size_t turns);

  size_t size() const { return messages.size(); }
  bool is_assistant(size_t turn) const { return messages[turn]["role"] == "assistant"; }

  Json messages = Json::array();
  std::vector<bool> trained;  // a flag per message
  Json template_variables = Json::object();
  bool is_of_texts = false;  // its row had a "prompt", and that and any answer were not messages
  std::vector<ImageSource> image_parts;
  Images images;  // for its first tags; any other tag is text
};

// Those of all turns but the assistant's.
int64_t count_image_tags(const Json& messages);
// With a typed part for each of its first `images` tags, which is how templates are told of an image.
Json with_image_parts(Json messages, int64_t images);

// None if the row is in no chat format.
std::optional<Conversation> conversation_of(Fields& row);

}  // namespace onefold
