#include "chat/turn_reader.h"

#include <algorithm>
#include <bit>

#include "base/text.h"

namespace onefold {
namespace {

constexpr std::array<std::string_view, 4> kMarkTexts{"<think>", "</think>", kCallStart, kCallEnd};
constexpr const char* kSpaces = " \t\r\n";

// Without an end that `mark` may begin with.
std::string_view without_start_of(std::string_view text, std::string_view mark) {
  for (size_t length = std::min(text.size(), mark.size() - 1); length > 0; --length) {
    if (text.ends_with(mark.substr(0, length))) return text.substr(0, text.size() - length);
  }
  return text;
}

std::string_view without_last_spaces(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

size_t past_spaces(std::string_view text, size_t from) {
  return std::min(text.find_first_not_of(kSpaces, from), text.size());
}

// Without a last character whose other bytes are yet to come.
std::string_view in_whole_characters(std::string_view text) {
  for (size_t length = 1; length <= std::min<size_t>(3, text.size()); ++length) {
    const auto needed =
        static_cast<size_t>(std::countl_one(static_cast<uint8_t>(text[text.size() - length])));
    if (needed != 1) return needed > length ? text.substr(0, text.size() - length) : text;
  }
  return text;
}

}  // namespace

Json Turn::message() const {
  Json message{{"role", "assistant"}, {"content", as_valid_utf8(content)}};
  if (!reasoning.empty()) message["reasoning_content"] = as_valid_utf8(reasoning);
  for (const ToolCall& call : calls) {
    message["tool_calls"].push_back(
        {{"type", "function"},
         {"function", {{"name", call.name}, {"arguments", Json::parse(call.arguments)}}}});
  }
  return message;
}

TurnReader::TurnReader(const Dialogue& dialogue, std::span<const TokenId> context, TurnRules rules)
    : dialogue_(dialogue), rules_(std::move(rules)) {
  if (!rules_.is_chat) return;
  for (size_t mark = 0; mark < kMarks; ++mark)
    mark_tokens_.at(mark) = dialogue.control_token(std::string(kMarkTexts.at(mark)));
  constexpr size_t kTokensOfAnOpening = 12;
  add(context.last(std::min(context.size(), kTokensOfAnOpening)));
  starts_in_reasoning_ = without_last_spaces(text_).ends_with(kMarkTexts[kThinkOpen]);
  text_.clear();
  mark_offsets_.clear();
}

void TurnReader::add(std::span<const TokenId> tokens) {
  for (const TokenId token : tokens) {
    if (const auto* const mark = std::ranges::find(mark_tokens_, token); mark != mark_tokens_.end()) {
      mark_offsets_.insert(text_.size());
      text_ += kMarkTexts.at(mark - mark_tokens_.begin());
    } else if (text_.empty() && rules_.is_chat && dialogue_.text_of(token).starts_with(' ')) {
      // Some tokenizers drop the space that starts a text.
      const bool keeps_it =
          dialogue_.encoder().decode({&token, 1}, /*keep_special_tokens=*/false).starts_with(' ');
      text_ = dialogue_.text_of(token).substr(keeps_it ? 0 : 1);
    } else {
      text_ += dialogue_.text_of(token);
    }
  }
}

size_t TurnReader::find(Mark mark, std::string_view text, size_t from) const {
  size_t at = text.find(kMarkTexts.at(mark), from);
  while (at != kNowhere && mark_tokens_.at(mark) && !mark_offsets_.contains(at))
    at = text.find(kMarkTexts.at(mark), at + 1);
  return at;
}

std::string_view TurnReader::settled_text(bool is_whole) const {
  const std::string_view all = text_;
  size_t end = all.size();
  for (const std::string& stop : rules_.stop_strings) end = std::min(end, all.find(stop));
  if (is_whole) return all.substr(0, end);
  for (const std::string& stop : rules_.stop_strings) end = std::min(end, without_start_of(all, stop).size());
  std::string_view text = all.substr(0, end);
  for (size_t mark = 0; mark < kMarks && rules_.is_chat; ++mark)
    end = std::min(end, without_start_of(text, kMarkTexts.at(mark)).size());
  return in_whole_characters(text.substr(0, end));
}

Turn TurnReader::read(bool is_whole) const {
  const std::string_view text = settled_text(is_whole);
  if (!rules_.is_chat) return {.content = std::string(text)};
  Turn turn;
  size_t from = past_spaces(text, 0);
  if (from == text.size() && !is_whole) return turn;
  const bool opens_reasoning = dialogue_.has_reasoning() && find(kThinkOpen, text, from) == from;
  if (!opens_reasoning && !starts_in_reasoning_) {
    read_content(text, 0, is_whole, turn);
    return turn;
  }
  if (opens_reasoning) from = past_spaces(text, from + kMarkTexts[kThinkOpen].size());
  const size_t end = find(kThinkClose, text, from);
  turn.reasoning = without_last_spaces(text.substr(0, end).substr(from));
  if (end != kNowhere)
    read_content(text, past_spaces(text, end + kMarkTexts[kThinkClose].size()), is_whole, turn);
  return turn;
}

// A malformed call stays in the content.
void TurnReader::read_content(std::string_view text, size_t from, bool is_whole, Turn& turn) const {
  const CallSyntax syntax = rules_.tools.empty() ? CallSyntax::kNone : dialogue_.call_syntax();
  if (syntax == CallSyntax::kLlama && trimmed(text.substr(from)).starts_with('{')) {
    if (!is_whole) return;
    if (auto call = parse_call(text.substr(from), syntax, rules_.tools)) {
      turn.calls.push_back(std::move(*call));
      return;
    }
  }
  if (syntax == CallSyntax::kNone || syntax == CallSyntax::kLlama) {
    turn.content = text.substr(from);
    return;
  }
  size_t open = find(kCallOpen, text, from);
  if (!is_whole) {
    turn.content = without_last_spaces(text.substr(0, open).substr(from));
    return;
  }
  // An argument may quote the closing delimiter, but trying every later one would take quadratic time.
  constexpr int64_t kClosingsTried = 8;
  for (; open != kNowhere; open = find(kCallOpen, text, std::max(from, open + 1))) {
    const size_t body = open + kMarkTexts[kCallOpen].size();
    size_t close = find(kCallClose, text, body);
    for (int64_t tries = 0; close != kNowhere && tries < kClosingsTried; ++tries) {
      if (auto call = parse_call(text.substr(body, close - body), syntax, rules_.tools)) {
        turn.calls.push_back(std::move(*call));
        turn.content += text.substr(from, open - from);
        from = close + kMarkTexts[kCallClose].size();
        break;
      }
      close = find(kCallClose, text, close + 1);
    }
  }
  turn.content += text.substr(from);
  if (!turn.calls.empty()) turn.content.resize(without_last_spaces(turn.content).size());
}

}  // namespace onefold
