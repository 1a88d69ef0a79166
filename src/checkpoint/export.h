#pragma once

#include "checkpoint/pretrained.h"

namespace onefold {

// Trained tensors, from a live model or a checkpoint, on their way to Hugging Face files.
struct Export {
  const Pretrained& origin;            // gives the config and the tokenizer
  DType dtype;                         // of the files
  std::vector<TensorSource> base;      // the whole model, with the tensors that are carried over
  std::vector<TensorSource> adapters;  // under the names of their Parameters
  Json adapter_config;
};

// Both publish the folder in one step.
// The model, with any adapters merged into it.
void export_model(const fs::path& folder, const Export& contents);
void export_adapter(const fs::path& folder, const Export& contents);

std::vector<TensorSource> sources_of(const Decoder& model, ParameterKind kind);
// The named tensors, as they are. `files` must outlive the result.
std::vector<TensorSource> sources_of(const TensorFiles& files, const std::vector<std::string>& names);

}  // namespace onefold
