#include "checkpoint/export.h"

#include "checkpoint/adapter.h"

namespace onefold {
namespace {

std::vector<TensorSource> with_adapters_merged(const Export& contents) {
  std::map<std::string, std::function<Tensor()>> factors;
  for (const TensorSource& factor : contents.adapters) factors[factor.name] = factor.fetch;

  std::vector<TensorSource> tensors = contents.base;
  for (TensorSource& tensor : tensors) {
    if (!tensor.name.ends_with(".weight")) continue;
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
    const auto a = factors.find(module + ".lora_A.weight");
    if (a == factors.end()) continue;
    tensor.fetch = [weight = tensor.fetch, a = a->second, b = factors.at(module + ".lora_B.weight"),
                    scale = lora_from_config(contents.adapter_config).scale()] {
      return merged_weight(weight(), a(), b(), scale);
    };
  }
  return tensors;
}

}  // namespace

void export_model(const fs::path& folder, const Export& contents) {
  publish_directory(folder, [&](const fs::path& staging) {
    write_model_weights(staging, with_adapters_merged(contents));
    contents.origin.write_side_files(staging, contents.dtype);
  });
}

void export_adapter(const fs::path& folder, const Export& contents) {
  publish_directory(folder, [&](const fs::path& staging) {
    write_adapter(staging, contents.adapter_config, contents.adapters);
    contents.origin.write_tokenizer_files(staging);
  });
}

std::vector<TensorSource> sources_of(const Decoder& model, ParameterKind kind) {
  std::vector<TensorSource> sources;
  for (const Parameter* parameter : model.parameters().of_kind(kind)) {
    sources.push_back(TensorSource::of(parameter->name, parameter->weight.value));
  }
  return sources;
}

std::vector<TensorSource> sources_of(const TensorFiles& files, const std::vector<std::string>& names) {
  std::vector<TensorSource> sources;
  sources.reserve(names.size());
  for (const std::string& name : names) {
    sources.push_back({name, files.info(name), [&files, name] { return files.read(name); }});
  }
  return sources;
}

}  // namespace onefold
