#include "model/families/readers.h"

namespace onefold {

ModelSpec read_mistral(const Json& config) {
  AttentionSpec attention = read_heads(config);
  attention.window = size_or_none_at(config, "sliding_window", 4096);
  ModelSpec spec = read_decoder(config, attention, {.max_positions = 131072, .may_slide = true});
  for (size_t layer = 0; layer < spec.layers.size(); ++layer) {
    if (type_of_layer(config, layer) == "full_attention") spec.layers[layer].attention.window = 0;
  }
  return spec;
}

}  // namespace onefold
