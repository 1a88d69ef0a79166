#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "data/image.h"

namespace onefold {

// A view of one sequence to train on or to score.
struct Sample {
  // The first token is never a target, since nothing predicts it.
  int64_t targets() const { return std::count(is_target.begin() + 1, is_target.end(), 1); }

  // The tokens before the first that predicts a target.
  std::span<const TokenId> context() const {
    return tokens.first(std::find(is_target.begin() + 1, is_target.end(), 1) - is_target.begin() - 1);
  }

  std::span<const TokenId> tokens;
  std::span<const uint8_t> is_target;  // a flag per token
  std::span<const float> cutoffs;      // one per target, from top-p or top-k sampling; or none
  bool continues_pack = false;         // counts as one sample with the sample before it
  std::span<const uint16_t> routes;    // the experts to replay, token after token; or none
  std::optional<int64_t> identity;     // keys its dropout; by default, its place in the step does
  bool completes_pair = false;         // always in the same pass as the sample before it
  std::span<const Image> images;
};

// Of an Example, or of anything with the same three members.
Sample sample_of(const auto& example) {
  return {.tokens = example.tokens, .is_target = example.is_target, .images = example.images};
}

using Samples = std::span<const Sample>;

inline int64_t count_targets(Samples samples) {
  int64_t targets = 0;
  for (const Sample& sample : samples) targets += sample.targets();
  return targets;
}

inline int64_t count_tokens(Samples samples) {
  int64_t tokens = 0;
  for (const Sample& sample : samples) tokens += std::ssize(sample.tokens);
  return tokens;
}

}  // namespace onefold
