#pragma once

#include <map>
#include <optional>
#include <span>

#include "base/interface.h"
#include "base/json.h"
#include "base/numbers.h"

namespace onefold {

struct Encoding {
  TokenIds ids;
  std::vector<std::pair<int64_t, int64_t>> offsets;  // each token's range of the text, in code points
};

// A private-use character, which breaks up a marker that a message only quotes.
constexpr std::string_view kBreak = "\xF4\x8F\xBF\xBD";

// A model's tokenizer and chat template, supplied by the host.
class Tokenizer : public Interface {
 public:
  virtual Encoding encode(const std::string& text, bool add_special_tokens) const = 0;
  // kBreak is dropped, and an added token that it has broken up is ordinary text.
  virtual Encoding encode_with_breaks(const std::string& text) const = 0;
  // Ids that the tokenizer lacks decode to nothing.
  virtual std::string decode(std::span<const TokenId> ids, bool keep_special_tokens) const = 0;

  // By id, the bytes that a token adds to a text: none for a special token.
  virtual std::vector<std::string> token_texts() const = 0;

  virtual std::map<std::string, TokenId> special_tokens() const = 0;
  // Those, and the other added tokens that the chat template writes, such as <tool_call>.
  virtual std::map<std::string, TokenId> control_tokens() const = 0;
  virtual std::optional<TokenId> end_token() const = 0;
  virtual std::optional<TokenId> padding_token() const = 0;
  // Every token, as its files spell it.
  virtual std::map<std::string, TokenId> vocabulary() const = 0;

  // Of its files, the libraries that read them, and the date if a template asks for it.
  virtual std::string fingerprint() const = 0;

  virtual bool has_chat_template() const = 0;
  // `variables` holds "messages" and whatever else the template may read. Throws a Refusal if it objects.
  virtual std::string render(const Json& variables) const = 0;
};

}  // namespace onefold
