#pragma once

#include "model/reshard.h"
#include "parallel/roles.h"
#include "rollout/engine.h"

namespace onefold {

// Brings the trainer's weights to the engines, and proves that they arrived. Every rank of the job makes each
// call, the engines between two of their steps.
class Publisher {
 public:
  struct Probe {
    TokenIds tokens;
    // In fp32 the largest gap between two log-probs, and otherwise the mean gap between two probabilities.
    double tolerance = 0;
  };

  // `model` is the trainer's or an engine's, as this rank's role is.
  Publisher(const World& job, const Roles& roles, const Decoder& model, Probe probe,
            int64_t bucket_bytes = kBucketBytes);

  // Throws a PublicationFailure, on every rank, unless the engines now serve the trainer's weights. Their
  // ranks pass the `engine` that is to sample from them.
  void publish(int64_t version, RolloutEngine* engine = nullptr);

  // Its two halves. With LoRA only the adapter moves, and the frozen base is compared only the first time.
  void transfer() const;
  void verify(int64_t version, RolloutEngine* engine = nullptr);

 private:
  const Parameters& trainers() const {
    return (roles_.trains(job_.rank()) ? model_ : other_role_).parameters();
  }
  const Parameters& engines() const {
    return (roles_.trains(job_.rank()) ? other_role_ : model_).parameters();
  }

  // On the leader each says what is wrong, if anything.
  std::string compare_digests() const;
  std::string compare_probes() const;
  // This one says so on every rank.
  std::string compare_samples(const TokenIds& prompt, int64_t version, RolloutEngine* engine) const;
  double decode_gap(const TokenIds& prompt, int64_t version, RolloutEngine* engine) const;

  World job_;
  Roles roles_;
  const Decoder& model_;
  Decoder other_role_;  // an outline
  Resharding resharding_;
  Probe probe_;
  bool has_compared_base_ = false;
};

}  // namespace onefold
