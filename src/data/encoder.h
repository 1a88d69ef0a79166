#pragma once

#include <set>
#include <tuple>

#include "data/chat_template.h"

namespace onefold {

constexpr int kIgnoredLabel = -100;

// Tokenising takes hundreds of bytes for each byte of text, so a huge text is only sized up.
struct TextTooLong : std::exception {
  explicit TextTooLong(int64_t tokens) : least_tokens(tokens) {}

  int64_t least_tokens;
};

// A row as it will be trained.
struct Example {
  int64_t length() const { return std::max(std::ssize(tokens), untokenised_length); }
  // Nothing predicts the first token.
  bool has_target() const {
    return tokens.size() > 1 && std::find(is_target.begin() + 1, is_target.end(), 1) != is_target.end();
  }
  static auto fields(auto& self) {
    return std::tie(self.tokens, self.is_target, self.lost_reasoning, self.row, self.untokenised_length,
                    self.images, self.was_cut);
  }

  TokenIds tokens;
  std::vector<uint8_t> is_target;
  bool lost_reasoning = false;  // the template left out a trained turn's reasoning
  int64_t row = 0;
  int64_t untokenised_length = 0;  // the least that it has, where it was too long to be tokenised
  Images images;
  bool was_cut = false;
};

struct EncoderConfig {
  int64_t vocabulary = 0;
  TokenIds end_tokens;  // from the model's configs
  bool apply_chat_template = true;
  Json template_variables = Json::object();
  std::string system;
  std::optional<int64_t> most_tokens;  // a longer text may throw TextTooLong
  bool checks_tool_calls = true;
  ImageReader images{{.obstacle = "the model reads only text"}, {}};
  bool trains_as_prompted = true;
  bool leaves_texts_plain = false;
  std::string end_token;  // the user's
};

// Text to tokens and back, the same way for training and for sampling.
class Encoder {
 public:
  // Without a tokenizer it takes ready token ids only.
  Encoder(std::unique_ptr<Tokenizer> tokenizer, EncoderConfig config);

  Example conversation(Conversation conversation) const;
  Example text(const std::string& text) const;
  // With no template.
  Example exchange(const std::string& prompt, const std::string& answer) const;
  // All of a conversation, for a model that judges it. A special token that a message spells stays text.
  Example transcript(Conversation conversation) const;
  // With the marks of its images.
  TokenIds prompt(Conversation conversation) const;
  // With no template, and with the tokenizer's start token.
  Encoding encode_plain(const std::string& text) const;
  // What a template has printed, from messages that may have been through break_markers().
  TokenIds rendered(const std::string& text) const;
  TokenIds ready_ids(const Json& ids, const std::string& key) const;
  // Each image's marks take the place of the one token that a template has printed for it. Ready ids may have
  // one for each mark already, and further ones that a model has sampled.
  Example with_images(Example example, const Images& images, bool are_ready = false) const;

  // An image shows as one placeholder.
  std::string decode(std::span<const TokenId> ids, bool keep_special_tokens) const;
  // Every token that ends an answer: the configs', the tokenizer's and the chat template's.
  std::set<TokenId> stop_tokens() const;
  // The one of those with which the model is trained to end it.
  std::optional<TokenId> usual_end_token() const;
  // Changes with anything that could change a token.
  Json identity() const;

  bool has_tokenizer() const { return tokenizer_ != nullptr; }
  const Tokenizer& tokenizer() const;
  // Null if none is in use.
  const ChatTemplate* chat_template() const { return chat_ ? &*chat_ : nullptr; }
  const ImageReader& images() const { return config_.images; }
  const std::string& default_system() const { return config_.system; }

 private:
  Encoding within_vocabulary(Encoding encoding) const;
  bool is_plain(const Conversation& conversation) const;
  void check_no_image_is_missing(const TokenIds& tokens) const;
  Example plain_exchange(const Conversation& conversation) const;
  Example with_end_token(Example example) const;
  Encoding encode(const std::string& text, bool add_special_tokens) const;
  void size_up(std::string_view text) const;

  std::unique_ptr<Tokenizer> tokenizer_;
  EncoderConfig config_;
  std::optional<ChatTemplate> chat_;
};

}  // namespace onefold
