#pragma once

#include "model/spec.h"

namespace onefold {

// One for each model_type. It gets the decoder's own config, and takes transformers' defaults.
ModelSpec read_llama(const Json& config);
ModelSpec read_mistral(const Json& config);
ModelSpec read_qwen2(const Json& config);
ModelSpec read_qwen3(const Json& config);
ModelSpec read_qwen3_moe(const Json& config);
ModelSpec read_qwen3_next(const Json& config);
ModelSpec read_qwen3_5(const Json& config);
ModelSpec read_qwen3_5_moe(const Json& config);
ModelSpec read_qwen3_vl(const Json& config);
ModelSpec read_qwen3_vl_moe(const Json& config);
ModelSpec read_glm4_moe(const Json& config);
ModelSpec read_glm4_moe_lite(const Json& config);
ModelSpec read_deepseek_v3(const Json& config);

// What they are made of. Each refuses by the key's name.

// A positive integer. Without a fallback it must be there.
int64_t size_at(const Json& config, const std::string& key, int64_t fallback = 0);
// The same, but 0 where the key is null, and the fallback only where it is absent.
int64_t size_or_none_at(const Json& config, const std::string& key, int64_t fallback);
void require(const Json& config, const std::string& key, const Json& supported);
// Null where the config lists no types.
const Json& type_of_layer(const Json& config, size_t layer);

// The heads. By default they divide the hidden size between them.
AttentionSpec read_heads(const Json& config, int64_t default_head_size = 0);

struct DecoderDefaults {
  int64_t max_positions = 32768;
  double norm_epsilon = 1e-6;
  std::optional<double> rotary_share;  // none where the family turns whole heads
  bool may_slide = false;
};
// With this attention and no experts in every layer.
ModelSpec read_decoder(const Json& config, const AttentionSpec& attention,
                       const DecoderDefaults& defaults = {});

// Their sizes. `count_key` is the family's name for their number.
ExpertsSpec read_experts(const Json& config, const std::string& count_key);

}  // namespace onefold
