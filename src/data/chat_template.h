#pragma once

#include <set>

#include "data/conversation.h"
#include "data/tokenizer.h"

namespace onefold {

struct TextSpan {
  size_t begin;
  size_t end;
};

struct RenderedChat {
  std::string text;
  // In bytes, one for each assistant turn: what the model would have to produce, with its end token.
  std::vector<TextSpan> assistant_spans;
};

// Renders a conversation once, whole, and finds the assistant's turns in that text. Comparing the renderings
// of its prefixes would not do: Qwen3's template prints a turn differently once another follows.
class ChatTemplate {
 public:
  // `end_tokens` may close a turn as well as the template's usual marker.
  ChatTemplate(const Tokenizer& tokenizer, Json variables, const TokenIds& end_tokens);

  // `as_prompted` mends a last turn that the template prints otherwise than the model would meet it.
  RenderedChat render(const Conversation& conversation, bool as_prompted = true) const;
  std::string render_prompt(const Conversation& conversation) const;
  // The first tags of the messages are those of so many `images`.
  std::string render_text(const Json& messages, const Json& row_variables, bool add_generation_prompt,
                          int64_t images = 0) const;

  std::optional<TokenId> turn_end_token() const { return turn_end_token_; }
  // Every token with which the template ends the model's turn.
  std::set<TokenId> turn_end_tokens() const;
  // As GLM's does. It prints nothing after the last turn.
  bool ends_turns_with_next_role() const { return markers_.is_next_role; }

 private:
  // What the template prints around an assistant turn, learnt from a probe conversation.
  struct Markers {
    std::string header;
    std::string generation_prompt;  // the header, and whatever else a model is given to start its turn
    std::string end;
    bool is_next_role = false;
    std::string end_of_calls;  // then the role that follows tool calls, if there is one
    std::string system_role;   // and the one that may follow too, and that no model says
  };

  Markers learn_markers(const Json& row_variables) const;
  // The special token that directly follows the assistant's turn, the second of these; or nothing.
  std::string role_after(const Json& messages, const Json& row_variables) const;
  // The text of the messages, with the last turn as a model would be asked for it, and would say it.
  std::string render_whole(const Json& messages, const Json& row_variables, const Markers& markers,
                           int64_t images) const;

  const Tokenizer& tokenizer_;
  Json variables_;
  std::map<std::string, TokenId> special_tokens_;
  std::vector<std::string> other_ends_;
  Markers markers_;
  std::optional<TokenId> turn_end_token_;
};

// An assistant turn's, from its own key or from its text.
std::string reasoning_of(const Json& message);
// Puts kBreak into each marker that any text within `value` holds.
void break_markers(Json& value, const std::vector<std::string>& markers);
// Just past the first of `markers` in the text.
size_t end_of_first(std::string_view text, const std::vector<std::string>& markers);

}  // namespace onefold
