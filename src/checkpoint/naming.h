#pragma once

#include <set>

#include "checkpoint/safetensors.h"
#include "model/parameter.h"
#include "model/spec.h"

namespace onefold {

// One tensor of a Hugging Face file, which holds a region of a parameter.
struct StoredTensor {
  std::string name;
  Shape shape;
  Region region;
  bool is_transposed = false;  // in its last two dimensions, which `shape` has as they are stored
};

// How a model's files lay out its parameters. An export keeps the layout that was read.
struct Naming {
  // That of the family's published models.
  static Naming usual_for(const ModelSpec& spec);
  static Naming found_in(const TensorFiles& files, const Parameters& parameters);
  static Naming from_json(const Json& saved);
  Json to_json() const;

  std::string file_name(const std::string& parameter) const;
  std::vector<StoredTensor> tensors_of(const ParameterSpec& parameter) const;

  bool under_language_model = false;
  bool fused_experts = false;
  // The parameters that keep fp32 and were stored so.
  std::set<std::string> in_fp32;
  // Fused experts whose inputs come before their outputs, as in the published Qwen3-VL.
  std::set<std::string> transposed;
};

}  // namespace onefold
