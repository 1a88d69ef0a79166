#pragma once

#include "train/trainer.h"

namespace onefold {

// A sample on which weights are tried, since a step's metrics are those of the weights before it. Every rank
// makes each call.
class WeightProbe {
 public:
  // Keeps the one with the most targets, of these and the one that it has.
  void offer(Samples samples);
  bool empty() const { return tokens_.empty(); }

  // The mean negative log-prob of its targets.
  double surprise(const Decoder& model, const MicroBatchLimit& limit, double temperature) const;
  // On its first few tokens.
  double gradient_norm(Trainer& trainer) const;

 private:
  Sample sample() const { return {.tokens = tokens_, .is_target = is_target_, .images = images_}; }

  TokenIds tokens_;
  std::vector<uint8_t> is_target_;
  Images images_;
};

bool are_finite(const Parameters& parameters);

}  // namespace onefold
