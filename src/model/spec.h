#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace onefold {

// The architecture of a model. Families differ only in these values.
struct ModelSpec {
  // Refuses what the Decoder would compute wrongly. `source` names the file in messages.
  static ModelSpec from_config(const Json& config, const std::string& source);

  std::string family;
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t feed_forward = 0;
  int64_t vocabulary = 0;
  int64_t max_positions = 0;
  double norm_epsilon = 0;
  double initializer_range = 0;
  bool tied_head = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool feed_forward_bias = false;
  bool query_key_norm = false;
  std::vector<float> rotary_frequencies;  // [head_size / 2]
};

}  // namespace onefold
