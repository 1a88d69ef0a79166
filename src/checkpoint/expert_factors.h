#pragma once

#include "base/json.h"
#include "checkpoint/safetensors.h"
#include "model/lora.h"

namespace onefold {

// How PEFT stores the adapters of routed experts. It wraps their module once for each adapted parameter, so
// the first of two lies under "base_layer". A is [experts x rank, in], and B is [out, rank x experts].

// A module such as "model.layers.0.mlp.experts.base_layer" -> our name for it. Any other stays. `config` is
// the adapter's.
std::string from_peft_module(const std::string& module, const Json& config);

// The factor as PEFT has it, if it is of experts.
TensorSource to_peft_factor(const TensorSource& factor, const LoraSpec& lora);

// `shape` is ours, [experts, rows, columns].
Shape peft_shape_of(const std::string& factor, const Shape& shape);
Tensor from_peft_factor(const std::string& factor, const Shape& shape, const Tensor& stored);

}  // namespace onefold
