#pragma once

#include "base/error.h"
#include "chat/turn_reader.h"
#include "ops/sample.h"

namespace onefold {

// A request of OpenAI's API, for a chat completion or a plain one.
struct ApiRequest {
  // Refuses what is malformed, and any field that would change the result and is not honoured.
  static ApiRequest parse(const std::string& body, bool is_chat, const Dialogue& dialogue);

  TokenIds prompt_tokens(const Dialogue& dialogue, const Images& images = {}) const;
  // For the engine, which also ends a turn after its one call if no more are allowed.
  std::vector<std::string> stop_strings() const;

  TurnRules reading;
  Json prompt;                      // messages, text or token ids
  Json variables = Json::object();  // the template's, with the tools
  std::vector<ImageSource> image_parts;
  ops::SamplingRule rule;
  std::optional<int64_t> max_tokens;
  std::optional<int64_t> seed;
  int64_t choices = 1;
  bool ignores_stop_tokens = false;
  bool allows_parallel_calls = true;
  bool streams = false;
  bool streams_usage = false;
  bool with_logprobs = false;
  bool with_token_ids = false;
};

// OpenAI's code for the error, and the refusal that gets it.
constexpr const char* kContextExceeded = "context_length_exceeded";
struct ContextExceeded : Refusal {
  using Refusal::Refusal;
};

}  // namespace onefold
