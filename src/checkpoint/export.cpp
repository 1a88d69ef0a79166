#include "checkpoint/export.h"

#include "checkpoint/adapter.h"
#include "checkpoint/expert_factors.h"

namespace onefold {
namespace {

std::vector<TensorSource> tensors_of(const Export& contents, bool of_adapter, const WeightSource& weights) {
  std::vector<TensorSource> tensors;
  for (const Parameter& each : contents.model.parameters()) {
    // A score head belongs to both the model and its adapter.
    if ((each.kind == ParameterKind::kAdapter) != of_adapter && each.name != kScoreName) continue;
    const Parameter* const parameter = &each;
    const DType dtype = contents.naming.in_fp32.contains(parameter->name) ? at::kFloat : contents.dtype;
    for (const StoredTensor& stored : contents.naming.tensors_of(*parameter)) {
      const int64_t row_dimension = std::ssize(parameter->shape) - std::ssize(stored.shape);
      tensors.push_back(
          {stored.name, {dtype, stored.shape}, [&weights, parameter, row_dimension, stored](Slice rows) {
             const Tensor values = weights(*parameter, stored.region.narrowed(row_dimension, rows));
             return stored.is_transposed && values.defined() ? values.transpose(1, 2).contiguous() : values;
           }});
    }
  }
  return tensors;
}

void write_model_weights(const fs::path& folder, const std::vector<TensorSource>& tensors,
                         int64_t shard_bytes) {
  std::vector<std::vector<TensorSource>> shards(1);
  int64_t total_bytes = 0;
  int64_t shard_start = 0;
  for (const TensorSource& tensor : in_writing_order(tensors)) {
    if (!shards.back().empty() && total_bytes + tensor.info.bytes() - shard_start > shard_bytes) {
      shards.emplace_back();
      shard_start = total_bytes;
    }
    shards.back().push_back(tensor);
    total_bytes += tensor.info.bytes();
  }
  if (shards.size() == 1) {
    write_safetensors(folder / kModelWeightsFile, tensors);
    return;
  }
  std::map<std::string, std::string> files;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = formatted("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_safetensors(folder / file, shards[i]);
    for (const TensorSource& tensor : shards[i]) files[tensor.name] = file;
  }
  write_json(folder / kModelIndexFile, {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", files}});
}

void write_stop_tokens(const fs::path& folder, const Export& contents) {
  if (contents.model.spec().is_reward_model) return;
  const Json generation = contents.origin.generation_config_stopping_on(contents.stop_tokens);
  if (!generation.is_null()) write_json(folder / kGenerationConfigFile, generation);
}

// The other ranks supply their shards by asking for what the leader does, in the same order.
void publish(const fs::path& folder, const World& world, const std::vector<TensorSource>& tensors,
             const std::function<void(const fs::path&)>& write) {
  if (world.leads()) {
    publish_directory(folder, write);
  } else {
    for (const TensorSource& tensor : in_writing_order(tensors))
      tensor.for_each_part([](const Tensor& /*part*/) {});
  }
  world.barrier();
}

}  // namespace

void export_model(const fs::path& folder, const Export& contents, int64_t shard_bytes) {
  const std::optional<LoraSpec>& lora = contents.model.lora();
  const WeightSource weights =
      lora ? with_adapter_merged(contents.weights, contents.weights, *lora) : contents.weights;
  std::vector<TensorSource> tensors = tensors_of(contents, /*of_adapter=*/false, weights);
  const World& world = contents.model.mesh().world();
  if (world.leads()) tensors.insert(tensors.end(), contents.carried.begin(), contents.carried.end());
  publish(folder, world, tensors, [&](const fs::path& staging) {
    write_model_weights(staging, tensors, shard_bytes);
    contents.origin.write_side_files(staging, contents.dtype);
    write_stop_tokens(staging, contents);
  });
}

void export_adapter(const fs::path& folder, const Export& contents) {
  std::vector<TensorSource> factors = tensors_of(contents, /*of_adapter=*/true, contents.weights);
  const LoraSpec lora = contents.model.lora().value_or(LoraSpec());
  for (TensorSource& factor : factors) factor = to_peft_factor(factor, lora);
  publish(folder, contents.model.mesh().world(), factors, [&](const fs::path& staging) {
    write_adapter(staging, contents.model.spec(), contents.adapter_config, factors);
    contents.origin.write_tokenizer_files(staging);
    write_stop_tokens(staging, contents);
    if (!contents.base_digest.empty())
      write_json(staging / kBaseRecordFile, {{"weights", contents.base_digest},
                                             {"config", contents.origin.config()},
                                             {"rope_scaling", contents.rope_override}});
  });
}

}  // namespace onefold
