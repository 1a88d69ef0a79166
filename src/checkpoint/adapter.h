#pragma once

#include "checkpoint/pieces.h"
#include "model/decoder.h"

namespace onefold {

constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

// A LoRA adapter in PEFT's layout.
class PeftAdapter {
 public:
  // Refuses features of PEFT that Onefold would ignore.
  PeftAdapter(const fs::path& folder, const ModelSpec& base);

  const LoraSpec& spec() const { return spec_; }
  const fs::path& folder() const { return folder_; }
  const TensorFiles& files() const { return *files_; }
  DType dtype() const { return files_->info(files_->names().front()).dtype; }
  bool has_score_head() const { return keys_.contains(kScoreName); }
  // Of the factors, and any score head. Valid while this object lives.
  WeightSource source() const;

 private:
  fs::path folder_;
  std::shared_ptr<TensorFiles> files_ = std::make_shared<TensorFiles>();
  std::map<std::string, std::string> keys_;  // by parameter
  LoraSpec spec_;
};

bool is_of_a_reward_model(const fs::path& adapter);
bool adapts_the_tower(const fs::path& adapter);

// adapter_config.json for a LoRA on `base_name`.
Json adapter_config(const LoraSpec& lora, const ModelSpec& base, const std::string& base_name);
LoraSpec lora_from_config(const Json& config);
// Of a config that adapter_config() has made.
std::set<std::string> modules_of(const Json& config, const ModelSpec& base);

// `factors` carry PEFT's names without their prefix, under either root.
void write_adapter(const fs::path& folder, const ModelSpec& base, const Json& config,
                   std::vector<TensorSource> factors);

// Gives weight + scale * B A for the adapted modules, in fp32 on the host.
WeightSource with_adapter_merged(WeightSource base, WeightSource factors, LoraSpec lora);

}  // namespace onefold
