#include "chat/dialogue.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {
namespace {

constexpr const char* kProbe = "PROBE_0";

// A short exchange to render in place of the real one. Some templates print a result with its call's name.
Json stand_in_for(const Json& turn) {
  Json answer{{"role", "assistant"}, {"content", kProbe}};
  for (Json call : member(turn, "tool_calls")) {
    call["function"]["arguments"] = {{"probe", kProbe}};
    answer["tool_calls"] = Json::array({call});
  }
  return {{{"role", "user"}, {"content", "?"}}, answer};
}

size_t byte_offset(std::string_view text, int64_t code_points) {
  size_t at = 0;
  while (at < text.size() && (is_continuation_byte(text[at]) || code_points-- > 0)) ++at;
  return at;
}

}  // namespace

Dialogue::Dialogue(const Encoder& encoder)
    : encoder_(encoder),
      control_tokens_(encoder.tokenizer().control_tokens()),
      special_texts_(names_in(encoder.tokenizer().special_tokens())),
      stop_tokens_(encoder.stop_tokens()),
      token_texts_(encoder.tokenizer().token_texts()) {
  for (const auto& [text, token] : control_tokens_) {
    if (is_stop_token(token)) stop_texts_.push_back(text);
  }
  if (encoder.chat_template() == nullptr) return;
  const std::string name = "probe_tool";
  const Json call{{"type", "function"}, {"function", {{"name", name}}}};
  syntax_ = syntax_of(try_to_render(stand_in_for({{"tool_calls", Json::array({call})}})), name);
  Json thinking = stand_in_for({});
  thinking.back()["reasoning_content"] = "?";
  has_reasoning_ =
      control_tokens_.contains("</think>") || try_to_render(thinking).find("</think>") != kNowhere;
}

std::string Dialogue::try_to_render(const Json& messages) const {
  try {
    return render(messages, Json::object());
  } catch (const BadRow&) {
    return "";
  }
}

void Dialogue::check_has_tools() const {
  if (syntax_ != CallSyntax::kNone) return;
  refuse(
      "the model's chat template has no tool calls in Hermes', Qwen3.5's, GLM's or Llama 3's syntax; use a "
      "model that has, or put such a chat_template.jinja into the model's folder");
}

std::string Dialogue::render(Json messages, Json variables, int64_t images) const {
  const ChatTemplate* const chat = encoder_.chat_template();
  if (chat == nullptr)
    refuse(
        "a conversation needs a chat template; use a model that has one, and leave --apply-chat-template on");
  for (Json& message : messages) {
    if (message["role"] == "tool") {
      message = quoted(std::move(message));
    } else {
      break_markers(message, special_texts_);
    }
  }
  if (variables.contains("tools")) break_markers(variables["tools"], special_texts_);
  return chat->render_text(messages, variables, /*add_generation_prompt=*/true, images);
}

Json Dialogue::quoted(Json message) const {
  break_markers(message, names_in(control_tokens_));
  return message;
}

TokenIds Dialogue::opening(const Json& messages, const Json& variables, const Images& images) const {
  if (const int64_t tags = images.empty() ? 0 : count_image_tags(messages); tags != std::ssize(images)) {
    reject_row("the first messages have {} for {}; keep one {} tag for each", counted(tags, "tag"),
               counted(std::ssize(images), "image"), kImageTag);
  }
  return encoder_.with_images({encoder_.rendered(render(messages, variables, std::ssize(images)))}, images)
      .tokens;
}

int64_t Dialogue::shared_length(const TokenIds& opening) const {
  constexpr int64_t kLongestGenerationPrompt = 32;
  const int64_t last = std::ssize(opening) - 1;
  for (int64_t length = last; length > std::max<int64_t>(0, last - kLongestGenerationPrompt); --length) {
    if (is_stop_token(opening[length - 1])) return length;
  }
  return last;
}

// Templates print a turn differently once another follows, so the rendering is cut at the stand-in's end
// token, and not compared with a shorter one.
TokenIds Dialogue::between_turns(const Json& last, TokenId last_token, const Json& observations,
                                 Json variables) const {
  Json messages = stand_in_for(last);
  messages.insert(messages.end(), observations.begin(), observations.end());
  variables.erase("tools");
  const std::string whole = render(std::move(messages), std::move(variables));
  const std::string_view rest = std::string_view(whole).substr(std::min(whole.find(kProbe), whole.size()));
  const size_t end = end_of_first(rest, stop_texts_);
  if (end == kNowhere)
    refuse(
        "the chat template ends the model's turns with no stop token; fix the template, or \"eos_token_id\"");
  const std::string& stop = *std::ranges::find_if(
      stop_texts_, [&](const std::string& text) { return rest.substr(0, end).ends_with(text); });
  // With that token in front, since a tokenizer may treat the start of a text differently.
  TokenIds tokens = encoder_.rendered(std::string(rest.substr(end - stop.size())));
  // Where that token opens the next turn, the model may have opened another's.
  const bool is_sampled = encoder_.chat_template()->ends_turns_with_next_role() ? last_token == tokens.front()
                                                                                : is_stop_token(last_token);
  if (is_sampled) tokens.erase(tokens.begin());
  return tokens;
}

std::string Dialogue::shortened(const std::string& text, int64_t most_tokens) const {
  const std::string mark = "[...cut...]";
  if (std::ssize(text) < most_tokens) return text;
  const Tokenizer& tokenizer = encoder_.tokenizer();
  const std::string broken = quoted(text);
  const auto offsets = (broken == text ? tokenizer.encode(text, /*add_special_tokens=*/false)
                                       : tokenizer.encode_with_breaks(broken))
                           .offsets;
  if (std::ssize(offsets) <= most_tokens) return text;
  const int64_t kept = std::max<int64_t>(
      2, most_tokens - std::ssize(tokenizer.encode(mark, /*add_special_tokens=*/false).ids));
  const size_t head = byte_offset(broken, offsets[kept / 2].first);
  const size_t tail = byte_offset(broken, offsets[offsets.size() - (kept / 2) - 1].second);
  return replaced(broken.substr(0, head) + mark + broken.substr(std::max(head, tail)), kBreak, "");
}

std::optional<TokenId> Dialogue::control_token(const std::string& text) const {
  const auto found = control_tokens_.find(text);
  return found == control_tokens_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace onefold
