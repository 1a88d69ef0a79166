#pragma once

#include "base/tensor.h"

namespace onefold {

// How a batch's tokens see the tokens before them: the only difference between training and sampling.
// Each layer that mixes tokens does so through a method here.
class SequenceState {
 public:
  SequenceState() = default;
  virtual ~SequenceState() = default;
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  // query [tokens, heads, size]; key, value [tokens, KV heads, size] -> [tokens, heads, size].
  virtual Tensor attend(int64_t layer, const Tensor& query, const Tensor& key, const Tensor& value) = 0;
};

}  // namespace onefold
