#include "commands/support/model_source.h"

#include <ATen/Parallel.h>

#include "backends/select.h"
#include "base/error.h"
#include "base/log.h"

namespace onefold {
namespace {

constexpr const char* kOneDevice = "this release runs one process on one device, so leave the option out";

fs::path locate(std::string_view option, const std::string& name, Host& host, bool with_weights) {
  if (fs::exists(name)) return name;
  const size_t slash = name.find('/');
  const bool could_be_hub_id = slash != std::string::npos && slash > 0 && slash == name.rfind('/') &&
                               !name.starts_with('.') && !name.ends_with(".json");
  if (!could_be_hub_id)
    refuse("{} {} does not exist; pass a folder, or a hub id such as Qwen/Qwen3-0.6B", option, name);
  try {
    return host.download(name, with_weights);
  } catch (const Refusal& error) {
    refuse("{} {} is no local folder, and {}", option, name, error.what());
  }
}

}  // namespace

void ModelOptions::declare(Options& options) {
  options.section("Model");
  options.add("model", model, "A Hugging Face folder or hub id, or a config file with --random-init")
      .required()
      .names_a_path();
  options.add("adapter", adapter, "A PEFT LoRA adapter for the model").names_a_path();
  options.add("random-init", random_init, "Draw the weights instead of loading them").fixed_for_a_run();
  options.add("seed", seed, "Fixes all randomness").fixed_for_a_run();
}

std::vector<std::string> dtype_choices() { return {"auto", "float32", "bfloat16", "fp32", "bf16"}; }

std::optional<DType> parse_dtype(const std::string& choice) {
  if (choice == "auto") return std::nullopt;
  return choice.starts_with('b') ? at::kBFloat16 : at::kFloat;
}

void DeviceOptions::declare(Options& options) {
  options.section("Device");
  options.add("device", device, "Where to run").one_of({"auto", "cpu", "cuda", "npu"});
  options
      .add("dtype", dtype, "Of weights and activations; auto is bfloat16 on accelerators and float32 on CPU")
      .one_of(dtype_choices());
  options.add("threads", threads, "CPU threads (default: one a core)").at_least(1).at_most(4096);

  options.section("Several devices (not in this release; only the defaults are accepted)");
  for (const char* name : {"nproc-per-node", "nnodes", "tensor-model-parallel-size",
                           "pipeline-model-parallel-size", "expert-model-parallel-size"}) {
    options.add(name, one, "").only_default(kOneDevice);
  }
  for (const char* name : {"node-rank", "max-restarts"}) options.add(name, zero, "").only_default(kOneDevice);
  for (const char* name : {"fully-async", "optimizer-cpu-offload"})
    options.add(name, off, "").only_default(kOneDevice);
  options.add("sequence-parallel", sequence_parallel, "Changes nothing on one device");
}

BackendScope DeviceOptions::open(const ModelSpec& spec) {
  if (threads) at::set_num_threads(static_cast<int>(*threads));
  std::unique_ptr<Backend> selected = select_backend({device, parse_dtype(dtype), spec.head_size});
  dtype = dtype_name(selected->dtype());
  note("device   {}, {}", selected->description(), dtype);
  note("kernels  {}", selected->kernel_summary());
  return BackendScope(std::move(selected));
}

void TextOptions::declare(Options& options) {
  options.section("Text");
  options.add("system", system, "The system prompt of rows that have none");
  options.add("apply-chat-template", apply_chat_template, "Use the model's chat template, where it has one");
  options.add("apply-chat-template-kwargs", template_variables, "Variables for the template");
  options.add("enable-thinking", enable_thinking, "Sets the template's enable_thinking");
  options.add("skip-bad-rows", skip_bad_rows, "Count and skip bad rows instead of refusing them");
}

void warn_beyond_context(const ModelSpec& spec, int64_t longest_sequence) {
  if (longest_sequence <= spec.max_positions) return;
  warn("a sequence may reach {} tokens, and the model was made for {}", longest_sequence, spec.max_positions);
}

ModelSource::ModelSource(const ModelOptions& options, Host& host, bool with_weights)
    : options_(options),
      host_(host),
      name_(with_absolute_path(options.model)),
      pretrained_(locate("--model", options.model, host, with_weights && !options.random_init)) {
  if (!options.adapter.empty()) adapter_.emplace(locate("--adapter", options.adapter, host, true), spec());
}

std::optional<LoraSpec> ModelSource::adapter_spec() const {
  return adapter_ ? std::optional(adapter_->spec()) : std::nullopt;
}

Encoder ModelSource::make_encoder(const TextOptions& text) const {
  EncoderConfig config{spec().vocabulary, pretrained_.end_tokens(), text.apply_chat_template,
                       text.template_variables, text.system};
  if (text.enable_thinking) config.template_variables["enable_thinking"] = *text.enable_thinking;
  return {pretrained_.has_tokenizer() ? host_.load_tokenizer(pretrained_.folder()) : nullptr,
          std::move(config)};
}

std::unique_ptr<Decoder> ModelSource::load(const std::optional<LoraSpec>& lora, Trainable trainable) {
  auto model = std::make_unique<Decoder>(spec(), lora, trainable);
  if (options_.random_init) {
    model->parameters().initialize(ParameterKind::kBase, options_.seed, spec().initializer_range);
  } else {
    carried_ = pretrained_.load_into(*model);
  }
  if (!adapter_) {
    model->parameters().initialize(ParameterKind::kAdapter, options_.seed, spec().initializer_range);
  } else if (lora) {
    adapter_->load_into(*model);
  } else {
    adapter_->merge_into(*model);
  }
  return model;
}

Export ModelSource::contents_of(const Decoder& model) const {
  const std::optional<LoraSpec>& lora = model.lora();
  return {pretrained_, backend().dtype(), sources_of(model, ParameterKind::kBase),
          sources_of(model, ParameterKind::kAdapter), lora ? adapter_config(*lora, spec(), name_) : Json()};
}

void ModelSource::export_model(const Decoder& model, const fs::path& folder) const {
  Export contents = contents_of(model);
  const TensorFiles original = carried_.empty() ? TensorFiles() : pretrained_.open_weights();
  std::ranges::move(sources_of(original, carried_), std::back_inserter(contents.base));
  onefold::export_model(folder, contents);
}

void ModelSource::export_adapter(const Decoder& model, const fs::path& folder) const {
  onefold::export_adapter(folder, contents_of(model));
}

}  // namespace onefold
