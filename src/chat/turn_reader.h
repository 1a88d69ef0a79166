#pragma once

#include <array>

#include "chat/dialogue.h"

namespace onefold {

// What the model has said in one turn.
struct Turn {
  // As chat templates and rewards read it.
  Json message() const;

  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;
};

struct TurnRules {
  bool is_chat = true;  // otherwise all is content
  Json tools;           // without any, a call is content too
  std::vector<std::string> stop_strings;
};

// Reads a turn as its tokens come. A delimiter that has a token of its own counts only as that token.
class TurnReader {
 public:
  // The `context` may have opened the turn's reasoning.
  TurnReader(const Dialogue& dialogue, std::span<const TokenId> context, TurnRules rules);

  void add(std::span<const TokenId> tokens);
  // Until it `is_whole`, only what no later token can change, and no calls.
  Turn read(bool is_whole) const;

 private:
  enum Mark : uint8_t { kThinkOpen, kThinkClose, kCallOpen, kCallClose, kMarks };

  size_t find(Mark mark, std::string_view text, size_t from) const;
  std::string_view settled_text(bool is_whole) const;
  void read_content(std::string_view text, size_t from, bool is_whole, Turn& turn) const;

  const Dialogue& dialogue_;
  TurnRules rules_;
  std::array<std::optional<TokenId>, kMarks> mark_tokens_;
  std::set<size_t> mark_offsets_;  // where those tokens stand in the text
  bool starts_in_reasoning_ = false;
  std::string text_;
};

}  // namespace onefold
