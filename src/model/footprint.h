#pragma once

#include "model/spec.h"

namespace onefold {

// What a model costs in memory and arithmetic. Bytes are those of one rank in a tensor group of `tensor`.
class Footprint {
 public:
  Footprint(const ModelSpec& spec, int64_t element_size, int64_t tensor)
      : spec_(spec), element_size_(element_size), tensor_(tensor) {}

  // For each token of a pass: what a layer keeps for the backward pass; its input alone; and what it needs
  // besides while it is at work.
  int64_t kept_bytes(const LayerSpec& layer) const;
  int64_t input_bytes() const { return spec_.hidden * element_size_ / tensor_; }
  int64_t working_bytes(const LayerSpec& layer, bool fuses_delta_rule) const;

  // A chunk's logits and the copies made from them; and the same in training, with their gradients.
  int64_t head_bytes(int64_t rows) const;
  int64_t trained_head_bytes(int64_t rows, bool fuses_logprobs) const;
  // In sampling.
  int64_t step_bytes() const;  // for each row of a decode step
  int64_t kv_bytes_per_token() const;
  int64_t state_bytes_per_sequence() const;

  int64_t own_kv_heads() const { return std::max<int64_t>(1, spec_.kv_heads / tensor_); }
  int64_t own_conv_channels() const;

 private:
  const ModelSpec& spec_;
  int64_t element_size_;
  int64_t tensor_;
};

// DeltaNet keeps a state for each chunk that a sample has begun, so samples cost memory in whole chunks.
int64_t token_unit(const ModelSpec& spec);

constexpr int64_t kMostHeadRows = 8192;

// Logits are computed for this many rows at a time, so that a chunk holds about 2^26 values.
int64_t head_chunk_rows(const ModelSpec& spec);

// In training a rank has only its own words' logits. In bf16 it keeps the gradients of several chunks for one
// product, since each product reads the head, and reads and writes its whole fp32 gradient.
struct HeadSteps {
  HeadSteps(const ModelSpec& spec, int64_t element_size, int64_t tensor)
      : chunk(std::min(head_chunk_rows(spec) * tensor, kMostHeadRows)),
        span(element_size < 4 ? 4 * chunk : chunk) {}

  int64_t chunk;
  int64_t span;
};

// The work of a forward pass, in FLOPs.
struct ForwardWork {
  int64_t tokens = 0;
  int64_t scored_tokens = 0;
  int64_t attended_pairs = 0;  // of a query and a key
};
// With weights.
double product_flops(const ModelSpec& spec, const ForwardWork& work);
// Between tokens.
double mixing_flops(const ModelSpec& spec, const ForwardWork& work);

}  // namespace onefold
