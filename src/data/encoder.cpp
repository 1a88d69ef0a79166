#include "data/encoder.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {
namespace {

int64_t code_points(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, is_continuation_byte);
}

// Masks come from positions, never from token values: the padding token is often the end token too.
Example mark_targets(const Encoding& encoding, std::string_view text, const std::vector<TextSpan>& spans) {
  Example example{encoding.ids, std::vector<uint8_t>(encoding.ids.size(), 0)};
  for (const TextSpan& span : spans) {
    const int64_t begin = code_points(text.substr(0, span.begin));
    const int64_t end = code_points(text.substr(0, span.end));
    for (size_t i = 0; i < encoding.offsets.size(); ++i) {
      // A tokenizer that trims offsets gives a space an empty range, placed at its end.
      const auto [first, last] = encoding.offsets[i];
      if (last > begin && std::min(first, last - 1) < end) example.is_target[i] = 1;
    }
  }
  return example;
}

void check_calls_are_printed(const Json& message, std::string_view printed) {
  for (const Json& call : member(message, "tool_calls")) {
    const std::string name = field(call.at("function"), "name");
    if (printed.find(name) != kNowhere) continue;
    refuse(
        "the chat template leaves out the call of {}; use a model whose template has tool calls, or write "
        "the call into the turn's text",
        to_text(name));
  }
}

[[noreturn]] void needs_chat_template() {
  refuse(
      "without a chat template a row can hold only a prompt and its answer, as text; use a model that has a "
      "template, and leave --apply-chat-template on");
}

}  // namespace

Encoder::Encoder(std::unique_ptr<Tokenizer> tokenizer, EncoderConfig config)
    : tokenizer_(std::move(tokenizer)), config_(std::move(config)) {
  if (tokenizer_) {
    if (const auto end = tokenizer_->end_token()) config_.end_tokens.insert(config_.end_tokens.begin(), *end);
    if (!config_.end_token.empty()) {
      const TokenIds ids = tokenizer_->encode(config_.end_token, /*add_special_tokens=*/false).ids;
      if (ids.size() != 1)
        refuse("--eos-token {} is not one token of this model; check its spelling", config_.end_token);
      config_.end_tokens.insert(config_.end_tokens.begin(), ids[0]);
    }
    if (config_.apply_chat_template && tokenizer_->has_chat_template()) {
      chat_.emplace(*tokenizer_, config_.template_variables, config_.end_tokens);
    }
  }
  if (!config_.system.empty() && !chat_)
    refuse("--system needs a chat template, and none is in use; drop the option");
}

const Tokenizer& Encoder::tokenizer() const {
  if (!tokenizer_)
    refuse(R"(the row holds text, and the model has no tokenizer.json; add one, or give ready "input_ids")");
  return *tokenizer_;
}

void Encoder::size_up(std::string_view text) const {
  constexpr size_t kPieceBytes = size_t{64} << 10U;
  // More than a cut between two pieces can add.
  constexpr int64_t kTokensOfACut = 128;
  int64_t tokens = 0;
  while (config_.most_tokens && text.size() > kPieceBytes) {
    size_t end = kPieceBytes;
    while (end < text.size() && is_continuation_byte(text[end])) ++end;
    tokens +=
        std::ssize(tokenizer().encode(std::string(text.substr(0, end)), /*add_special_tokens=*/false).ids) -
        kTokensOfACut;
    if (tokens > config_.most_tokens) throw TextTooLong(tokens);
    text.remove_prefix(end);
  }
}

Encoding Encoder::encode(const std::string& text, bool add_special_tokens) const {
  size_up(text);
  return within_vocabulary(tokenizer().encode(text, add_special_tokens));
}

TokenIds Encoder::rendered(const std::string& text) const {
  if (text.find(kBreak) == kNowhere) return encode(text, /*add_special_tokens=*/false).ids;
  size_up(text);
  return within_vocabulary(tokenizer().encode_with_breaks(text)).ids;
}

Encoding Encoder::within_vocabulary(Encoding encoding) const {
  for (const TokenId id : encoding.ids) {
    if (id >= config_.vocabulary) {
      refuse(
          "the tokenizer gives the id {}, beyond the model's vocabulary of {}; use the model's own tokenizer",
          id, config_.vocabulary);
    }
  }
  return encoding;
}

// The tokenizer adds its start token, unless the text brings its own.
Encoding Encoder::encode_plain(const std::string& text) const {
  Encoding encoding = encode(text, /*add_special_tokens=*/true);
  if (encoding.ids.size() > 1 && encoding.ids[0] == encoding.ids[1]) {
    Encoding bare = encode(text, /*add_special_tokens=*/false);
    if (!bare.ids.empty() && bare.ids[0] == encoding.ids[0]) encoding = std::move(bare);
  }
  return encoding;
}

Example Encoder::with_end_token(Example example) const {
  if (config_.end_tokens.empty())
    refuse(R"(the model names no end token; set "eos_token_id" in its config.json)");
  if (const TokenId end = config_.end_tokens.front(); end < 0 || end >= config_.vocabulary) {
    refuse(
        "the end token has the id {}, beyond the model's vocabulary of {}; use the model's own tokenizer and "
        "config",
        end, config_.vocabulary);
  }
  if (example.tokens.empty() || example.tokens.back() != config_.end_tokens.front()) {
    example.tokens.push_back(config_.end_tokens.front());
    example.is_target.push_back(0);
  }
  example.is_target.back() = 1;
  return example;
}

Example Encoder::conversation(Conversation conversation) const {
  if (!chat_ || is_plain(conversation)) return plain_exchange(conversation);
  conversation.add_default_system(config_.system);
  const RenderedChat chat = chat_->render(conversation, config_.trains_as_prompted);

  std::vector<TextSpan> trained_spans;
  bool lost_reasoning = false;
  auto next_span = chat.assistant_spans.begin();
  for (size_t turn = 0; turn < conversation.size(); ++turn) {
    if (!conversation.is_assistant(turn)) continue;
    const TextSpan span = *next_span++;
    if (!conversation.trained[turn]) continue;
    trained_spans.push_back(span);
    const std::string_view printed = std::string_view(chat.text).substr(span.begin, span.end - span.begin);
    if (config_.checks_tool_calls) check_calls_are_printed(conversation.messages[turn], printed);
    lost_reasoning |=
        printed.find(trimmed(reasoning_of(conversation.messages[turn]))) == std::string_view::npos;
  }
  // The template prints any start token itself.
  Example example = mark_targets(encode(chat.text, /*add_special_tokens=*/false), chat.text, trained_spans);
  example.lost_reasoning = lost_reasoning;
  return with_images(std::move(example), conversation.images);
}

Example Encoder::with_images(Example example, const Images& images, bool are_ready) const {
  if (images.empty() && !are_ready) return example;
  const TokenId placeholder = config_.images.rules().placeholder;
  TokenIds& tokens = example.tokens;
  if (!images.empty()) example.is_target.resize(tokens.size());
  if (const int64_t printed = std::ranges::count(tokens, placeholder);
      !are_ready && printed != std::ssize(images)) {
    reject_row("with the chat template, the text has {} (id {}) for {}", counted(printed, "image token"),
               placeholder, counted(std::ssize(images), "image"));
  }
  int64_t at = 0;
  for (const Image& image : images) {
    const auto first = std::find(tokens.begin() + at, tokens.end(), placeholder);
    const int64_t run =
        std::find_if(first, tokens.end(), [&](TokenId id) { return id != placeholder; }) - first;
    const int64_t given = are_ready ? run : 1;
    if (given != 1 && given != image.tokens())
      reject_row("the ids have {} (id {}) for an image of {}", counted(given, "image token"), placeholder,
                 image.tokens());
    at = first - tokens.begin();
    tokens.insert(first, image.tokens() - given, placeholder);
    example.is_target.insert(example.is_target.begin() + at, image.tokens() - given, 0);
    example.images.emplace_back(image).first_token = at;
    for (int64_t token = 0; token < image.tokens(); ++token, ++at) {
      tokens[at] = image.mark(token);
      example.is_target[at] = 0;
    }
  }
  if (are_ready) check_no_image_is_missing(tokens);
  return example;
}

// A model may sample the image token, but hardly within the two that templates put around it.
void Encoder::check_no_image_is_missing(const TokenIds& tokens) const {
  const ImageRules& rules = config_.images.rules();
  if (!rules.obstacle.empty() || !tokenizer_) return;
  const auto is_text = [&](TokenId id) { return id != rules.placeholder; };
  for (auto first = tokens.begin();
       (first = std::find(first, tokens.end(), rules.placeholder)) != tokens.end();) {
    const auto end = std::find_if(first, tokens.end(), is_text);
    if (first != tokens.begin() && end != tokens.end() &&
        decode(TokenIds{*std::prev(first), *end}, /*keep_special_tokens=*/true) ==
            "<|vision_start|><|vision_end|>")
      reject_row(R"(the ids have the place of an image at token {}, and "images" has none for it)",
                 first - tokens.begin());
    first = end;
  }
}

// Anything that only a template can print brings it back.
bool Encoder::is_plain(const Conversation& conversation) const {
  return config_.leaves_texts_plain && conversation.is_of_texts && config_.system.empty() &&
         conversation.images.empty() && !conversation.template_variables.contains("tools");
}

Example Encoder::plain_exchange(const Conversation& conversation) const {
  if (conversation.size() != 2 || !conversation.trained[1] || !conversation.images.empty())
    needs_chat_template();
  if (conversation.messages[1].contains("tool_calls")) needs_chat_template();
  return exchange(conversation.messages[0]["content"], conversation.messages[1]["content"]);
}

Example Encoder::exchange(const std::string& prompt, const std::string& answer) const {
  const std::string whole = prompt + answer;
  return with_end_token(mark_targets(encode_plain(whole), whole, {{prompt.size(), whole.size()}}));
}

Example Encoder::transcript(Conversation conversation) const {
  if (!chat_ || is_plain(conversation)) {
    conversation.trained.back() = true;
    return plain_exchange(conversation);
  }
  conversation.add_default_system(config_.system);
  break_markers(conversation.messages, names_in(tokenizer().special_tokens()));
  return with_images(
      {rendered(chat_->render_text(conversation.messages, conversation.template_variables,
                                   /*add_generation_prompt=*/false, std::ssize(conversation.images)))},
      conversation.images);
}

Example Encoder::text(const std::string& text) const {
  TokenIds tokens = encode_plain(text).ids;
  std::vector<uint8_t> is_target(tokens.size(), text.empty() ? 0 : 1);
  Example example{std::move(tokens), std::move(is_target)};
  return text.empty() ? example : with_end_token(std::move(example));
}

TokenIds Encoder::prompt(Conversation conversation) const {
  if (!chat_ || is_plain(conversation)) {
    if (conversation.size() != 1 || !conversation.images.empty()) needs_chat_template();
    return encode_plain(conversation.messages[0]["content"]).ids;
  }
  conversation.add_default_system(config_.system);
  return with_images({encode(chat_->render_prompt(conversation), /*add_special_tokens=*/false).ids},
                     conversation.images)
      .tokens;
}

TokenIds Encoder::ready_ids(const Json& ids, const std::string& key) const {
  if (!ids.is_array()) reject_row(R"("{}" is not a list of token ids)", key);
  for (const Json& id : ids) {
    if (!id.is_number_integer() || id < 0 || id >= config_.vocabulary) {
      reject_row(R"("{}" holds {}, and the model's token ids run from 0 to {})", key, to_text(id),
                 config_.vocabulary - 1);
    }
  }
  return ids.get<TokenIds>();
}

std::string Encoder::decode(std::span<const TokenId> ids, bool keep_special_tokens) const {
  TokenIds shown;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!is_mark(ids[i])) {
      shown.push_back(ids[i]);
    } else if (i == 0 || !is_mark(ids[i - 1])) {
      shown.push_back(config_.images.rules().placeholder);
    }
  }
  return tokenizer_ ? tokenizer_->decode(shown, keep_special_tokens) : "";
}

Json Encoder::identity() const {
  const ImageRules& rules = config_.images.rules();
  // An image's path may be relative to the working folder.
  const Json of_images{
      rules.token_side,  rules.min_pixels,
      rules.max_pixels,  rules.placeholder,
      rules.allows_urls, rules.obstacle.empty() ? fs::current_path().string() : rules.obstacle};
  return {config_.vocabulary,           config_.end_tokens, config_.apply_chat_template,
          config_.template_variables,   config_.system,     tokenizer_ ? tokenizer_->fingerprint() : "",
          or_null(config_.most_tokens), of_images,          config_.trains_as_prompted,
          config_.leaves_texts_plain};
}

std::optional<TokenId> Encoder::usual_end_token() const {
  if (chat_ && chat_->turn_end_token()) return chat_->turn_end_token();
  return config_.end_tokens.empty() ? std::nullopt : std::optional(config_.end_tokens.front());
}

std::set<TokenId> Encoder::stop_tokens() const {
  std::set<TokenId> tokens(config_.end_tokens.begin(), config_.end_tokens.end());
  if (chat_) tokens.merge(chat_->turn_end_tokens());
  return tokens;
}

}  // namespace onefold
