#pragma once

#include "model/cost.h"
#include "model/spec.h"

namespace onefold {

// What a model costs in memory, from what its layers declare. Bytes are those of one rank.
class Footprint {
 public:
  Footprint(const ModelSpec& spec, const Sharding& sharding) : spec_(spec), sharding_(sharding) {}

  Cost cost(const LayerSpec& layer) const;

  // For each token of a pass: what a layer keeps for the backward pass; its input alone; and what it needs
  // besides while it is at work.
  int64_t kept_bytes(const LayerSpec& layer) const;
  int64_t input_bytes() const {
    return spec_.hidden * sharding_.element_size / (sharding_.tensor * sharding_.context);
  }
  int64_t working_bytes(const LayerSpec& layer, bool fuses_delta_rule) const;
  // The keys and values of a token that a pass shares between samples, for each further sample.
  int64_t copied_key_bytes() const;

  // A chunk's logits and the copies made from them; and the same in training, with their gradients.
  int64_t head_bytes(int64_t rows) const;
  int64_t trained_head_bytes(int64_t rows, bool fuses_logprobs) const;
  // In sampling.
  int64_t step_bytes() const;  // for each row of a decode step
  // Of so many tokens, of which the layers with a window have only some.
  int64_t kv_bytes(int64_t tokens, int64_t within_windows) const;
  int64_t kv_bytes_of_sequence(int64_t tokens) const {
    return kv_bytes(tokens, std::min(tokens, spec_.window()));
  }
  int64_t state_bytes_per_sequence() const;

 private:
  const ModelSpec& spec_;
  Sharding sharding_;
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
