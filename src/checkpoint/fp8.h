#pragma once

#include "base/json.h"
#include "checkpoint/safetensors.h"

namespace onefold {

// Matrices in FP8, each with a tensor of factors for its blocks, as DeepSeek, GLM and Qwen publish them.

// The rows and columns of a block; empty where the config has no quantisation. Refuses any other kind. The
// config is left as that of the unquantised model.
Shape take_fp8_block(Json& config, const fs::path& path);

// The same files, in which such matrices are bf16 and have no factors.
TensorFiles dequantized(TensorFiles files, const Shape& block, const fs::path& folder);

}  // namespace onefold
