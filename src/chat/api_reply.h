#pragma once

#include <functional>

#include "chat/api_request.h"
#include "rollout/trajectory.h"

namespace onefold {

// The answer to an ApiRequest, as messages for the host's endpoint: a "body", or a stream's "chunks".
class ApiReply {
 public:
  // `number` is the endpoint's for the request.
  ApiReply(int64_t number, ApiRequest request, TokenIds prompt, const Dialogue& dialogue,
           const std::string& model);

  const ApiRequest& request() const { return request_; }
  const TokenIds& prompt() const { return prompt_; }

  void add(int64_t choice, TokenId token, float logprob);
  // With whatever of it has not been added yet.
  void finish(int64_t choice, const Trajectory& answer);
  bool is_whole() const;
  Turn turn(int64_t choice) const;

  // Null if there is nothing new to send.
  Json take_message();

 private:
  struct Choice {
    TurnReader reader;
    TokenIds tokens;
    std::vector<float> logprobs;
    std::optional<FinishReason> finish_reason;
    // What has been sent.
    size_t sent_tokens = 0;
    size_t sent_reasoning = 0;
    size_t sent_content = 0;
    bool has_ended = false;
  };

  Json take_news(int64_t index);
  Json logprobs_of(const Choice& choice) const;
  Json usage() const;

  int64_t number_;
  ApiRequest request_;
  TokenIds prompt_;
  const Dialogue& dialogue_;
  Json head_;  // the fields that every chunk has
  std::vector<Choice> choices_;
  int64_t cached_tokens_ = 0;
  bool has_begun_ = false;
};

// Calls `accept`. Returns null or, if that refuses the request, the endpoint's message that says why.
Json refusal_of(int64_t number, const std::function<void()>& accept);

}  // namespace onefold
