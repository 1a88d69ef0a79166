#pragma once

#include <span>

#include "base/random.h"
#include "data/image.h"
#include "device/attention_layout.h"
#include "parallel/region.h"

namespace onefold {

// A piece of a sequence, to be computed in one forward pass.
struct Segment {
  std::span<const TokenId> tokens;
  // Tokens before this position are already known: the SequenceState has them.
  int64_t first_position = 0;
  std::span<const Image> images;  // of the whole sequence
};

// An image takes as many positions as its longer side has tokens. So from a token of text on, positions are
// this far behind.
int64_t position_lag(std::span<const Image> images, int64_t token);

// Flat tokens with no padding, for training, prefill and decode alike.
struct Batch {
  // Some tokens of an image, which are consecutive rows.
  struct ImageRows {
    const Image* image;
    Slice tokens;
    int64_t first_row;
  };

  explicit Batch(const std::vector<Segment>& segments);

  // Turns dropout on, with one key per segment.
  void key_dropout(const std::vector<RandomKey>& keys);

  // Drops the other rows of the tensors. The segments stay as they are.
  void keep_rows(int64_t first, int64_t count);

  int64_t size() const { return tokens.size(0); }
  // What each segment attends to: the tokens before it, and itself.
  AttentionLayout attention_layout() const;

  Tensor tokens;     // [tokens], int64; 0 within an image
  Tensor positions;  // [tokens], int64; where any sequence has an image, [tokens, (time, row, column)]
  std::vector<ImageRows> images;
  Offsets offsets;
  std::vector<int64_t> first_positions;  // [segments]
  Tensor dropout_keys;                   // [tokens], int32; undefined for no dropout
};

}  // namespace onefold
