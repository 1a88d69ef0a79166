#pragma once

#include <algorithm>
#include <cstdint>

namespace onefold {

constexpr int64_t kFp32Bytes = sizeof(float);

// What decides the bytes that one rank has of a layer.
struct Sharding {
  // Ranks beyond their number hold copies.
  int64_t own_kv_heads(int64_t kv_heads) const { return std::max<int64_t>(1, kv_heads / tensor); }

  int64_t element_size = 1;
  int64_t tensor = 1;
  int64_t context = 1;
};

// What a branch of a layer declares that it costs, for each token.
struct Cost {
  Cost operator+(Cost other) const {
    for (int64_t Cost::* const field :
         {&Cost::weights, &Cost::flops_per_key, &Cost::recurrence_flops, &Cost::divided_bytes,
          &Cost::repeated_bytes, &Cost::unfused_bytes, &Cost::cached_bytes, &Cost::expanded_bytes,
          &Cost::state_bytes, &Cost::exchanged_values})
      other.*field += this->*field;
    return other;
  }

  // Of all ranks together.
  int64_t weights = 0;  // that the token meets in products
  int64_t flops_per_key = 0;
  int64_t recurrence_flops = 0;
  int64_t exchanged_values = 0;  // between context ranks

  // Kept for the backward pass: what a tensor group divides, and what each of its ranks has.
  int64_t divided_bytes = 0;
  int64_t repeated_bytes = 0;
  int64_t unfused_bytes = 0;  // divided too, and needed for a while if the delta rule has no kernel

  // Of one rank that samples.
  int64_t cached_bytes = 0;
  int64_t expanded_bytes = 0;  // while a prefill attends to it
  int64_t state_bytes = 0;     // for each sequence instead
};

}  // namespace onefold
