#pragma once

#include <array>
#include <span>

#include "base/files.h"
#include "base/json.h"

namespace onefold {

// In the order in which they are tried.
inline constexpr std::array kPromptKeys{"prompt_ids",    "input_ids", "prompt", "messages",
                                        "conversations", "question",  "query",  "problem",
                                        "instruction",   "input",     "text"};
inline constexpr std::array kLabelKeys{
    "label",   "reward_model.ground_truth", "ground_truth", "answer", "solution", "completion", "output",
    "response"};
// In a table their cells may hold a list or an object, written as text.
inline constexpr std::array kNestedKeys{
    "messages",   "conversations",        "history",         "images",
    "tools",      "chat_template_kwargs", "input_ids",       "labels",
    "prompt_ids", "response_ids",         "reward_model",    "extra_info",
    "metadata",   "attention_mask",       "completion_mask", "assistant_masks",
    "loss_mask",  "position_ids",         "chosen_messages", "rejected_messages",
    "chosen_ids", "rejected_ids"};

// Whatever the letter case, spaces, hyphens and underscores.
bool is_same_key(std::string_view left, std::string_view right);
// In lower case, from snake_case or camelCase, without digits.
std::vector<std::string> words_of_key(std::string_view key);
bool is_among(std::string_view key, std::span<const char* const> keys);

// The member under `key`, or under another spelling of it. Null where there is none.
const Json& field(const Json& object, const std::string& key);
// Also if it is null.
bool has_key(const Json& object, std::string_view key);
// "a.b" reaches into an object.
const Json& field_at(const Json& object, const std::string& path);
// The first of `paths` that holds a value. Empty if none does.
std::string first_present(const Json& object, std::span<const char* const> paths);

// The object's keys, quoted, for a message.
std::string key_list(const Json& object);

// Null, or an empty text, list or object, also as a table writes those.
bool is_blank(const Json& value);

// A row, and which of its keys have been read.
class Fields {
 public:
  explicit Fields(const Json& row, fs::path folder = {}) : row_(row), folder_(std::move(folder)) {}

  // That of its file.
  const fs::path& folder() const { return folder_; }
  const Json& row() const { return row_; }
  bool has(const std::string& path) const { return !field_at(row_, path).is_null(); }
  const Json& read(const std::string& path);
  // Those that hold something.
  std::vector<std::string> unread() const;

 private:
  const Json& row_;
  fs::path folder_;
  std::vector<std::string> read_;
};

}  // namespace onefold
