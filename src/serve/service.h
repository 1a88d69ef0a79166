#pragma once

#include "chat/api_reply.h"
#include "host/mailbox.h"
#include "sampling/engine_loop.h"

namespace onefold {

// Answers an endpoint's requests from the engines, on the leader.
class Service : NonCopyable {
 public:
  struct Config {
    std::string model_name;
    int64_t replicas = 1;
    int64_t longest_sequence = 0;
    int64_t most_choices = 1;
    int64_t seed = 0;  // for requests that have none
    bool sees_images = false;
  };

  Service(Config config, const Dialogue& dialogue, Mailbox& endpoint)
      : config_(std::move(config)), dialogue_(dialogue), endpoint_(endpoint), loads_(config_.replicas) {}

  // For an EngineLoop. After a stop signal the endpoint takes no more requests, and says when it has closed.
  Orders exchange(const std::vector<EngineReport>& reports);

 private:
  struct Pending {
    ApiReply reply;
    int64_t first_id;  // of its choices, in the engine
    int64_t replica;
  };

  Json take_replies(const std::vector<EngineReport>& reports);
  Order accept(const Json& message);
  int64_t replica_for(const TokenIds& prompt) const;
  void abort(int64_t number, Orders& orders);
  void forget(int64_t number);

  Config config_;
  const Dialogue& dialogue_;
  Mailbox& endpoint_;
  std::map<int64_t, Pending> pending_;  // by the endpoint's number
  std::map<int64_t, int64_t> numbers_;  // by first id
  Shape loads_;                         // open choices, by replica
  int64_t next_id_ = 0;
  bool is_closing_ = false;
};

}  // namespace onefold
