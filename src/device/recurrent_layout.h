#pragma once

#include <optional>

#include "device/attention_layout.h"

namespace onefold {

// How DeltaNet sees packed sequences. A sequence may be a branch, which goes on from the end of its parent,
// as an answer does from its prompt. Branches directly follow their parent, which is no branch itself.
// `parents` has -1 for the other sequences, and may be empty if there is no branch.

// The convolution slides over places: each sequence's window, which is the width - 1 inputs before its first
// token here, and then its tokens. Rows count the tokens first, and then all windows. Indices are int32.
struct ConvLayout {
  ConvLayout() = default;
  ConvLayout(const Offsets& offsets, int64_t width, const Shape& parents = {});

  int64_t tokens = 0;
  Tensor row_of_place;
  Tensor place_of_row;
  Tensor sources;  // by place, the row that it reads: its own or, in a branch's window, one of the parent
  Tensor next_windows;  // the rows that each sequence leaves as its window
  // With branches, as int64: the rows that windows read, and for each window's row, which of them it reads.
  Tensor lent_rows;
  Tensor lender_of_window;
};

// Value head h uses key head h / (heads / key heads).
struct DeltaInputs {
  Tensor query;      // [tokens, key heads, key size]
  Tensor key;        // the same
  Tensor value;      // [tokens, heads, value size]
  Tensor log_decay;  // [tokens, heads], at most 0
  Tensor beta;       // [tokens, heads]
};

constexpr int64_t kDeltaChunkTokens = 64;

// For kernels that walk each sequence, a chunk of kDeltaChunkTokens at a time. Both are int32.
struct ChunkChains {
  Tensor chains;  // [sequences, 3]: the first chunk, one past the last, and the parent
  Tensor spans;   // [chunks, 2]: the first token, and how many there are
};

// For batched products. Chunks are listed by their number within their sequence, and the longest sequences
// come first, so the sequences that have an n-th chunk are always the first ones. Branches have a list of
// their own, after the others'.
struct ChunkBatches {
  struct Batch {
    int64_t first;
    int64_t count;
    std::optional<int64_t> first_before;  // none for first chunks
  };

  int64_t chunk_tokens = 0;
  std::vector<Batch> batches;
  Tensor token_of_place;  // [chunks x chunk tokens]; padding repeats a token
  Tensor is_token;        // [chunks, 1, chunk tokens, 1], fp32
  Tensor place_of_token;
  Tensor previous;     // [chunks]; for a chunk with none before it, the number of chunks plus its sequence's
  Tensor last_chunks;  // [sequences]
};

struct ChunkLayout {
  ChunkLayout() = default;
  explicit ChunkLayout(const Offsets& offsets, Shape parents = {});

  bool has_branches = false;
  ChunkChains by_sequence;
  ChunkBatches by_number;
};

}  // namespace onefold
