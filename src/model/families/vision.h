#pragma once

#include "data/image_reader.h"
#include "model/spec.h"

namespace onefold {

// Of Qwen3.5 and Qwen3-VL. `config` is the whole model's, and `preprocessor` its image processor's.
VisionSpec read_vision(const Json& config, const Json& preprocessor, const ModelSpec& decoder);
ImageRules read_image_rules(const Json& preprocessor, const VisionSpec& vision);

// The settings that those models are published with.
Json usual_preprocessor();

}  // namespace onefold
