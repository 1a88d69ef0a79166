#pragma once

// What the kernels of a decode step take. A step has one token per row. Rows need not be dense, but their
// last dimension is, and every index is int32 on the device, so that a replay of the step sees new values.

#include <compare>

#include "base/tensor.h"

namespace onefold {

// Of an RMSNorm over the last dimension.
struct NormWeight {
  Tensor weight;
  double epsilon = 0;
  bool zero_centered = false;  // the factor is 1 + weight
};

// Queries and keys as they leave their projection, with what is still to be done to them: norm, then rotary.
struct AttentionInputs {
  Tensor query;  // [tokens, heads, size]
  Tensor key;    // [tokens, KV heads, size]
  Tensor value;
  NormWeight query_norm;  // without a weight for none
  NormWeight key_norm;
  Tensor cos;  // [tokens, 1, turning dimensions]
  Tensor sin;
};

// One layer's keys and values, each [blocks, block tokens, KV heads, size].
struct KvPages {
  Tensor keys;
  Tensor values;
  // Then there is one KV head, and a token's whole key is its row of `keys` followed by its row of `values`.
  bool are_latent = false;
};

// Where each row's keys are, its own among them. Their order does not matter.
struct PagedRows {
  Tensor block_tables;  // [rows, most blocks]; entries beyond a row's length are some valid block
  Tensor lengths;       // [rows], at least 1
  // The same, but 0 for a row that only pads the step. A replay does not see these, unless its Graph updates
  // them.
  Shape host_lengths;
};

// Added to a query's or key's squared length.
constexpr double kUnitLengthEpsilon = 1e-6;

// Of Gated DeltaNet, after its convolution. Value head h uses key head h / (heads / key heads).
struct DeltaProjections {
  Tensor query;       // [tokens, key heads, key size], not yet of unit length
  Tensor key;         // the same
  Tensor value;       // [tokens, heads, value size]
  Tensor beta_logit;  // [tokens, heads]
  // log decay = -exp(log_decay_rate) x softplus(time_step + time_step_bias)
  Tensor time_step;       // [tokens, heads]
  Tensor time_step_bias;  // [heads], fp32
  Tensor log_decay_rate;  // [heads], fp32
};

// Each [rows, experts per token], the likeliest first.
struct ExpertChoice {
  Tensor experts;  // int32
  Tensor weights;  // fp32
};

// Adds scale x B A to each expert's matrix.
struct ExpertUpdate {
  Tensor a;  // [count, rank, in]; undefined for no update
  Tensor b;  // [count, out, rank]
  double scale = 1;
};

// Consecutive experts of a layer, at least one.
struct ExpertRange {
  int64_t count() const { return down.size(0); }

  Tensor gate_and_up;  // [count, 2 x width, hidden]
  Tensor down;         // [count, hidden, width]
  int64_t first = 0;
  int64_t of_all = 0;  // how many the layer has
  // No kernel gets a range with either.
  ExpertUpdate gate_and_up_update;
  ExpertUpdate down_update;
};

// What the rows' rules need between them. It decides which kernels run, so a graph serves only one value.
struct DrawNeeds {
  auto operator<=>(const DrawNeeds&) const = default;

  bool greedy = false;
  bool truncates = false;
  // Each set of needs has graphs of its own, so the value itself is not among them.
  static constexpr int64_t kLargeTopK = 1024;
  bool exceeds_large_top_k = false;
};

// How each row's token is drawn. Each is [rows] and dense.
struct DrawRules {
  Tensor keys;                 // int32, which fix the noise
  Tensor inverse_temperature;  // fp32: 1 / temperature, and 1 where greedy
  Tensor top_p;                // fp32; 1 keeps every token
  Tensor top_k;                // int32; 0 keeps every token
  Tensor greedy;  // int32; not 0 takes the first of the likeliest tokens, and then nothing is truncated
  DrawNeeds needs;
};

}  // namespace onefold
