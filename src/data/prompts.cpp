#include "data/prompts.h"

#include <array>

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"

namespace onefold {
namespace {

constexpr std::array kInputKeys{"prompt_ids",    "input_ids", "prompt", "messages",
                                "conversations", "question",  "query",  "problem",
                                "instruction",   "input",     "text"};
constexpr std::array kLabelKeys{
    "label",   "reward_model.ground_truth", "ground_truth", "answer", "solution", "completion", "output",
    "response"};

const Json& at_path(const Json& row, const std::string& path) {
  const size_t dot = path.find('.');
  if (dot == std::string::npos || row.contains(path)) return member(row, path);
  return at_path(member(row, path.substr(0, dot)), path.substr(dot + 1));
}

std::string detect_key(const Json& row, std::span<const char* const> candidates) {
  const auto found =
      std::ranges::find_if(candidates, [&](const char* key) { return !at_path(row, key).is_null(); });
  return found == candidates.end() ? "" : *found;
}

Prompt encode_prompt(const Json& row, const Encoder& encoder, const PromptRules& rules) {
  const std::string key = rules.input_key.empty() ? detect_key(row, kInputKeys) : rules.input_key;
  const Json& input = at_path(row, key);
  if (input.is_null()) {
    refuse(R"(the row has no "{}", only {}; name the prompt's key with --input-key)",
           key.empty() ? "prompt" : key, key_list(row));
  }
  Prompt prompt{.content = input, .label = label_of(row, rules.label_key), .row = row};
  if (input.is_array() && !input.empty() && input[0].is_number()) {
    prompt.tokens = encoder.ready_ids(input, key);
    prompt.content = encoder.decode(prompt.tokens, /*keep_special_tokens=*/false);
    return prompt;
  }

  Conversation conversation(row);
  if (key == "instruction") {
    conversation.add_instruction(row);
  } else {
    conversation.add({{key, input}}, key, "user");
  }
  // A row that was written for SFT ends with its answer.
  if (const size_t last = conversation.size() - 1; last > 0 && conversation.is_assistant(last)) {
    if (prompt.label.is_null() && rules.label_key.empty())
      prompt.label = conversation.messages[last]["content"];
    conversation.keep_first(last);
  }
  prompt.content = input.is_array() ? conversation.messages : conversation.messages.back()["content"];
  prompt.tokens = encoder.prompt(std::move(conversation));
  return prompt;
}

}  // namespace

const Json& label_of(const Json& row, const std::string& key) {
  if (!key.empty()) return at_path(row, key);
  // A null "label" is a missing label, and no reason to take another column.
  return at_path(row, row.contains("label") ? "label" : detect_key(row, kLabelKeys));
}

std::vector<Prompt> encode_prompts(const std::vector<Row>& rows, const Encoder& encoder,
                                   const PromptRules& rules) {
  std::vector<Prompt> prompts;
  for_each_row(rows, rules.bad_rows, [&](const Json& row, int64_t index) {
    Prompt prompt = encode_prompt(row, encoder, rules);
    if (prompt.tokens.empty()) refuse("the prompt is empty");
    if (prompt.label.is_null() && rules.needs_label) {
      refuse(R"(the row has no "{}" to reward against, only {}; name the label's key with --label-key)",
             rules.label_key.empty() ? "label" : rules.label_key, key_list(row));
    }
    prompt.index = index;
    prompts.push_back(std::move(prompt));
  });

  const int64_t total = std::ssize(prompts);
  const size_t too_long = std::erase_if(
      prompts, [&](const Prompt& prompt) { return std::ssize(prompt.tokens) > rules.max_length; });
  if (prompts.empty())
    refuse("every prompt is longer than {} tokens; raise --rollout-max-prompt-len", rules.max_length);
  if (too_long > 0) {
    warn("dropped {} of {}: longer than --rollout-max-prompt-len {}", too_long, counted(total, "prompt"),
         rules.max_length);
  }
  return prompts;
}

std::string fingerprint(const std::vector<Prompt>& prompts) {
  Checksum checksum;
  for (const Prompt& prompt : prompts) checksum.add(bytes_of(prompt.tokens)).add(to_text(prompt.label));
  return checksum.hex();
}

}  // namespace onefold
