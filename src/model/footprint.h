#pragma once

#include "model/spec.h"

namespace onefold {

// Logits are computed for this many rows at a time, so that a chunk holds about 2^26 values.
int64_t head_chunk_rows(const ModelSpec& spec);
// The most that the head needs at once: a chunk's logits and the copies made from them.
int64_t head_bytes(const ModelSpec& spec);

int64_t kv_bytes_per_token(const ModelSpec& spec, int64_t element_size);

enum class Activations : uint8_t { kForwardOnly, kRecomputed, kKept };
int64_t activation_bytes_per_token(const ModelSpec& spec, int64_t element_size, Activations activations);

// The work of a forward pass, in FLOPs.
struct ForwardWork {
  int64_t tokens = 0;
  int64_t scored_tokens = 0;
  int64_t attended_pairs = 0;  // of a query and a key
};
double product_flops(const ModelSpec& spec, const ForwardWork& work);
double attention_flops(const ModelSpec& spec, const ForwardWork& work);

}  // namespace onefold
