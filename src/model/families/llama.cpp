#include "model/families/readers.h"

namespace onefold {

ModelSpec read_llama(const Json& config) {
  AttentionSpec attention = read_heads(config);
  attention.qkv_bias = attention.output_bias = member_or(config, "attention_bias", false);
  ModelSpec spec = read_decoder(config, attention, {.max_positions = 2048});
  spec.feed_forward_bias = member_or(config, "mlp_bias", false);
  return spec;
}

}  // namespace onefold
