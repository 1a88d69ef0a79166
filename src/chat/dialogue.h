#pragma once

#include "chat/tool_calls.h"
#include "data/encoder.h"

namespace onefold {

// A conversation that the model takes part in, as tokens. All that the model does not sample comes from its
// own chat template, and nothing that it has sampled is rendered again.
class Dialogue {
 public:
  explicit Dialogue(const Encoder& encoder);

  const Encoder& encoder() const { return encoder_; }
  CallSyntax call_syntax() const { return syntax_; }
  // Whether the template knows <think>. To another, that is content like any other.
  bool has_reasoning() const { return has_reasoning_; }
  // Refuses unless the template shows the model its tools, in a syntax that we read.
  void check_has_tools() const;

  // Up to the start of the model's turn. `variables` are the template's. The first tags are the `images`.
  TokenIds opening(const Json& messages, const Json& variables, const Images& images = {}) const;
  // How much of an opening a longer conversation would begin with too.
  int64_t shared_length(const TokenIds& opening) const;
  // What follows the model's turn `last`, up to the start of its next: the end token unless that was sampled,
  // the `observations`, and the generation prompt.
  TokenIds between_turns(const Json& last, TokenId last_token, const Json& observations,
                         Json variables) const;

  // Every control token in the message is then text. That is done anyway for a tool's message, and for the
  // special tokens in any other.
  Json quoted(Json message) const;
  // At most so many tokens, with a mark in place of the middle.
  std::string shortened(const std::string& text, int64_t most_tokens) const;

  bool is_stop_token(TokenId token) const { return stop_tokens_.contains(token); }
  const std::vector<std::string>& token_texts() const { return token_texts_; }
  std::string_view text_of(TokenId token) const {
    return !is_mark(token) && token < std::ssize(token_texts_) ? token_texts_[token] : std::string_view();
  }
  std::optional<TokenId> control_token(const std::string& text) const;

 private:
  std::string render(Json messages, Json variables, int64_t images = 0) const;
  // Nothing if the template objects.
  std::string try_to_render(const Json& messages) const;

  const Encoder& encoder_;
  std::map<std::string, TokenId> control_tokens_;
  std::vector<std::string> special_texts_;
  std::set<TokenId> stop_tokens_;
  std::vector<std::string> stop_texts_;
  std::vector<std::string> token_texts_;
  CallSyntax syntax_ = CallSyntax::kNone;
  bool has_reasoning_ = false;
};

}  // namespace onefold
