#pragma once

#include <span>

#include "base/random.h"
#include "device/attention_layout.h"

namespace onefold {

// A piece of a sequence, to be computed in one forward pass.
struct Segment {
  std::span<const TokenId> tokens;
  // Tokens before this position are already known: the SequenceState has them.
  int64_t first_position = 0;
};

// Flat tokens with no padding, for training, prefill and decode alike.
struct Batch {
  explicit Batch(const std::vector<Segment>& segments);

  // Turns dropout on, with one key per segment.
  void key_dropout(const std::vector<RandomKey>& keys);

  // Drops the other rows of the tensors. The segments stay as they are.
  void keep_rows(int64_t first, int64_t count);

  int64_t size() const { return tokens.size(0); }
  // What each segment attends to: the tokens before it, and itself.
  AttentionLayout attention_layout() const;

  Tensor tokens;     // [tokens], int64
  Tensor positions;  // [tokens], int64
  Offsets offsets;
  std::vector<int64_t> first_positions;  // [segments]
  Tensor dropout_keys;                   // [tokens], int32; undefined for no dropout
};

}  // namespace onefold
