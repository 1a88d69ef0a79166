#include "data/prompts.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "data/ready_rows.h"
#include "data/row_checks.h"
#include "data/row_images.h"

namespace onefold {
namespace {

Prompt prompt_of_ids(const Example& ids, Json label, const Encoder& encoder, const PromptRules& rules) {
  Prompt prompt{.tokens = ids.tokens,
                .content = encoder.decode(ids.tokens, /*keep_special_tokens=*/false),
                .label = std::move(label),
                .images = ids.images};
  if (rules.opens_episodes || rules.keeps_messages)
    prompt.messages = Json::array({{{"role", "user"}, {"content", prompt.content}}});
  if (rules.opens_episodes) prompt.template_variables = Json::object();
  return prompt;
}

Prompt encode_prompt(Fields& row, Json label, const Encoder& encoder, const PromptRules& rules) {
  const std::string key = rules.input_key.empty() ? first_present(row.row(), kPromptKeys) : rules.input_key;
  const Json& input = row.read(key);
  if (input.is_null() && rules.needs_prompt) {
    refuse(R"(the row has no "{}", only {}; name the prompt's key with --input-key)",
           key.empty() ? "prompt" : key, key_list(row.row()));
  }
  if (input.is_array() && !input.empty() && input[0].is_number()) {
    const TokenIds ids = unpadded_range(row, key).of(encoder.ready_ids(input, key));
    return prompt_of_ids(encoder.with_images({ids}, listed_images(row, encoder.images()), /*are_ready=*/true),
                         std::move(label), encoder, rules);
  }

  Prompt prompt{.label = std::move(label)};
  Conversation conversation(row);
  if (input.is_null()) {
    conversation.add_text("user", "");
  } else if (rules.input_key.empty() || key == "instruction") {
    conversation.add_question(row, key);
  } else {
    // A key that the user has named holds the whole prompt.
    conversation.add(input, key, "user");
  }
  add_images(row, encoder.images(), conversation);
  // A row that was written for SFT ends with its answer.
  if (const size_t last = conversation.size() - 1; last > 0 && conversation.is_assistant(last)) {
    if (prompt.label.is_null() && rules.label_key.empty())
      prompt.label = conversation.messages[last]["content"];
    conversation.keep_first(last);
  }
  prompt.content = input.is_array() ? conversation.messages : conversation.messages.back()["content"];
  if (rules.opens_episodes || rules.keeps_messages) {
    if (!rules.tools.empty()) conversation.template_variables["tools"] = rules.tools;
    conversation.add_default_system(encoder.default_system());
    prompt.messages = conversation.messages;
    prompt.template_variables = conversation.template_variables;
  }
  prompt.tokens = encoder.prompt(conversation);
  prompt.images = images_in(prompt.tokens, conversation.images);
  return prompt;
}

}  // namespace

// A null "label" is a missing label, and no reason to take another column.
std::string label_key_of(const Json& row, const std::string& named) {
  if (!named.empty()) return named;
  return has_key(row, "label") ? "label" : first_present(row, kLabelKeys);
}

std::string label_text(const Prompt& prompt, const std::string& named) {
  if (prompt.label.is_null()) return "no labels";
  const std::string key = label_key_of(prompt.row, named);
  return formatted("labels from {}, such as {}", key.empty() ? "the last turn" : to_text(key),
                   abridged(to_text(prompt.label), 60));
}

const Json& label_of(const Json& row, const std::string& key) {
  return field_at(row, label_key_of(row, key));
}

Prompt prompt_of(const Json& row, Fields& text, int64_t index, const Encoder& encoder,
                 const PromptRules& rules) {
  refuse_media(text.row(), "the row");
  if (rules.refuses_weights)
    refuse_weights(text.row(), "prompt", "drop the key, or read it in a reward of your own");
  text.read(label_key_of(row, rules.label_key));
  Prompt prompt;
  try {
    prompt = encode_prompt(text, label_of(row, rules.label_key), encoder, rules);
  } catch (const TextTooLong&) {
    return {};
  }
  if (prompt.tokens.empty()) reject_row("the prompt is empty");
  if (prompt.label.is_null() && rules.needs_label) {
    refuse(R"(the row has no "{}" to reward against, only {}; name the label's key with --label-key)",
           rules.label_key.empty() ? "label" : rules.label_key, key_list(row));
  }
  prompt.index = index;
  prompt.row = prompt.images.empty() ? row : without_embedded_images(row);
  return prompt;
}

void keep_short(Records<Prompt>& prompts, int64_t max_length) {
  const int64_t total = prompts.size();
  prompts.drop_if(
      [&](const Prompt& prompt) { return prompt.tokens.empty() || std::ssize(prompt.tokens) > max_length; });
  if (prompts.empty())
    refuse(
        "every prompt is longer than {} tokens; raise --rollout-max-prompt-len, if the model's context "
        "allows it",
        max_length);
  if (prompts.size() < total) {
    warn("dropped {} of {}: longer than --rollout-max-prompt-len {}", total - prompts.size(),
         counted(total, "prompt"), max_length);
  }
}

std::string fingerprint(const Records<Prompt>& prompts) {
  Checksum checksum;
  prompts.each(
      [&](const Prompt& prompt) { checksum.add(bytes_of(prompt.tokens)).add(to_text(prompt.label)); });
  return checksum.hex();
}

std::string columns_fingerprint(const Records<Prompt>& prompts) {
  Checksum checksum;
  prompts.each([&](const Prompt& prompt) { checksum.add(to_text(prompt.row)); });
  return checksum.hex();
}

int64_t largest_image_of(const std::vector<Prompt>& prompts) {
  int64_t largest = 0;
  for (const Prompt& prompt : prompts) {
    for (const Image& image : prompt.images) largest = std::max(largest, image.tokens());
  }
  return largest;
}

int64_t longest_of(const std::vector<Prompt>& prompts) {
  int64_t longest = 0;
  for (const Prompt& prompt : prompts) longest = std::max(longest, std::ssize(prompt.tokens));
  return longest;
}

}  // namespace onefold
