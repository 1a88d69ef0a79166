#pragma once

#include "base/text.h"
#include "data/encoder.h"

namespace onefold::testing {

// A token for each byte, then the control tokens, then any `pieces` that only a model writes. Its template is
// ChatML with calls in one syntax.
class ByteTokenizer final : public Tokenizer {
 public:
  enum Control : uint16_t { kStart = 256, kEnd, kThink, kThinkEnd, kCall, kCallEnd, kFirstPiece };

  static Encoder encoder(std::string call_form, const std::vector<std::string>& pieces = {}) {
    return {std::make_unique<ByteTokenizer>(std::move(call_form), pieces), {.vocabulary = 1000}};
  }

  // In `call_form`, NAME and ARGUMENTS stand for a call's.
  ByteTokenizer(std::string call_form, const std::vector<std::string>& pieces)
      : call_form_(std::move(call_form)) {
    for (int byte = 0; byte < kStart; ++byte) texts_.emplace_back(1, static_cast<char>(byte));
    texts_.insert(texts_.end(),
                  {"<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"});
    texts_.insert(texts_.end(), pieces.begin(), pieces.end());
  }

  Encoding encode(const std::string& text, bool /*add_special_tokens*/) const override {
    Encoding encoding;
    int64_t characters = 0;
    for (std::string_view rest = text; !rest.empty();) {
      TokenId id = static_cast<uint8_t>(rest[0]);
      for (TokenId control = kStart; control < kFirstPiece; ++control)
        id = rest.starts_with(texts_[control]) ? control : id;
      const int64_t first = characters - (is_continuation_byte(rest[0]) ? 1 : 0);
      characters = first + (rest.starts_with(kBreak) ? 1 : std::ssize(texts_[id]));
      if (rest.starts_with(kBreak)) {
        rest.remove_prefix(kBreak.size());
        continue;
      }
      encoding.ids.push_back(id);
      encoding.offsets.emplace_back(first, characters);
      rest.remove_prefix(texts_[id].size());
    }
    return encoding;
  }
  Encoding encode_with_breaks(const std::string& text) const override { return encode(text, false); }

  std::string decode(std::span<const TokenId> ids, bool keep_special_tokens) const override {
    std::string text;
    for (const TokenId id : ids)
      text += keep_special_tokens || (id != kStart && id != kEnd) ? texts_.at(id) : "";
    return as_valid_utf8(text);
  }
  std::vector<std::string> token_texts() const override {
    std::vector<std::string> texts = texts_;
    texts[kStart] = texts[kEnd] = "";
    return texts;
  }

  std::map<std::string, TokenId> special_tokens() const override {
    return {{texts_[kStart], kStart}, {texts_[kEnd], kEnd}};
  }
  std::map<std::string, TokenId> control_tokens() const override {
    std::map<std::string, TokenId> tokens;
    // Where one piece spells a whole call, its delimiters have to count as text.
    const TokenId end = texts_.back().starts_with(texts_[kCall]) ? kCall : kFirstPiece;
    for (TokenId id = kStart; id < end; ++id) tokens[texts_[id]] = id;
    return tokens;
  }
  std::optional<TokenId> end_token() const override { return kEnd; }
  std::optional<TokenId> padding_token() const override { return std::nullopt; }
  std::map<std::string, TokenId> vocabulary() const override { return special_tokens(); }
  std::string fingerprint() const override { return ""; }
  bool has_chat_template() const override { return true; }

  std::string render(const Json& variables) const override {
    std::string text;
    for (const Json& message : variables["messages"]) {
      text +=
          formatted("<|im_start|>{}\n{}", to_plain_text(message["role"]), to_plain_text(message["content"]));
      for (const Json& call : member(message, "tool_calls")) {
        text += replaced(replaced(call_form_, "NAME", to_plain_text(call["function"]["name"])), "ARGUMENTS",
                         to_text(call["function"]["arguments"]));
      }
      text += "<|im_end|>\n";
    }
    return text + (variables["add_generation_prompt"] ? "<|im_start|>assistant\n" : "");
  }

 private:
  std::string call_form_;
  std::vector<std::string> texts_;
};

constexpr const char* kHermesForm = R"(<tool_call>{"name": "NAME", "arguments": ARGUMENTS}</tool_call>)";

}  // namespace onefold::testing
