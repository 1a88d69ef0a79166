#pragma once

#include "data/encoder.h"
#include "data/records.h"

namespace onefold {

struct Prompt {
  static auto fields(auto& self) {
    return std::tie(self.index, self.tokens, self.content, self.label, self.row, self.messages,
                    self.template_variables, self.images);
  }

  int64_t index = 0;  // its row in the data
  TokenIds tokens;
  Json content;  // the text or the messages, before any template
  Json label;    // null if it has none
  Json row;      // for users' reward functions
  // If they are kept: what the template was given. Ready ids have no variables, but in episodes.
  Json messages;
  Json template_variables;
  Images images;
};

struct PromptRules {
  std::string input_key;  // detected if empty; "a.b" reaches into an object
  std::string label_key;
  bool needs_label = false;
  int64_t max_length = 0;
  bool refuses_weights = false;
  bool passes_on_columns = false;  // to a reward of the user's
  bool opens_episodes = false;
  bool needs_prompt = true;     // an environment or an agent may bring its own
  bool keeps_messages = false;  // for another model's template
  Json tools;                   // their schemas, in place of the row's
};

// `text` is the row as far as it makes the prompt. One that is too long to be tokenised gets no tokens.
Prompt prompt_of(const Json& row, Fields& text, int64_t index, const Encoder& encoder,
                 const PromptRules& rules);

// Drops and counts the prompts that are too long, and refuses if none is left.
void keep_short(Records<Prompt>& prompts, int64_t max_length);

// The row's label under `key`, or under any usual key if that is empty. Null if it has none.
const Json& label_of(const Json& row, const std::string& key);

// That key. Empty if the row has none of them.
std::string label_key_of(const Json& row, const std::string& named);
// `labels from "answer", such as "42"`.
std::string label_text(const Prompt& prompt, const std::string& named);

// Changes with any token or label.
std::string fingerprint(const Records<Prompt>& prompts);
// And with any column, which a user's reward may read.
std::string columns_fingerprint(const Records<Prompt>& prompts);

int64_t longest_of(const std::vector<Prompt>& prompts);
// In tokens; 0 if none has one.
int64_t largest_image_of(const std::vector<Prompt>& prompts);

}  // namespace onefold
