#pragma once

#include "checkpoint/safetensors.h"
#include "model/decoder.h"

namespace onefold {

// A LoRA adapter in PEFT's layout.
class PeftAdapter {
 public:
  // Refuses features of PEFT that Onefold would ignore.
  PeftAdapter(const fs::path& folder, const ModelSpec& base);

  const LoraSpec& spec() const { return spec_; }
  DType dtype() const { return files_.info(files_.names().front()).dtype; }
  void load_into(const Decoder& model) const;
  // Adds the adapter's product to the weights of a model that has no adapter of its own.
  void merge_into(const Decoder& model) const;

 private:
  fs::path folder_;
  TensorFiles files_;
  LoraSpec spec_;
};

// adapter_config.json for a LoRA on `base_name`.
Json adapter_config(const LoraSpec& lora, const ModelSpec& base, const std::string& base_name);
LoraSpec lora_from_config(const Json& config);

// `factors` carry the names of their Parameters.
void write_adapter(const fs::path& folder, const Json& config, std::vector<TensorSource> factors);

// weight + scale * b a, in fp32 on the host.
Tensor merged_weight(const Tensor& weight, const Tensor& a, const Tensor& b, double scale);

}  // namespace onefold
