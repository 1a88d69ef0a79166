#include "commands/options/shared_options.h"

#include "device/kernel_slots.h"

namespace onefold {

std::vector<std::string> dtype_choices() { return {"auto", "float32", "bfloat16", "fp32", "bf16"}; }

void declare_model(Parser& parser, ModelOptions& options) {
  auto add = parser.section("Model");
  add("model", options.model, "Hugging Face folder or hub id; with --random-init, a config file is enough")
      .required()
      .names_a_path();
  add("adapter", options.adapter, "A PEFT LoRA adapter for the model").names_a_path();
  add("hub", options.hub,
      "Hub for model and dataset ids; auto means huggingface, and none allows only local folders")
      .one_of({"auto", "huggingface", "modelscope", "none"})
      .per_host();
  add("rope-scaling", options.rope_scaling,
      "With yarn, stretch the model's context to --max-model-len; or YaRN's settings, as in a config.json")
      .fixed_for_a_run();
  add("max-model-len", options.context,
      "Maximum tokens of a prompt and its answer together (default: the model's context; in serving, up to "
      "32768)")
      .within(2, 1e9);
  add("random-init", options.random_init, "Start from random weights").fixed_for_a_run();
  add("seed", options.seed, "Seed for all random choices").fixed_for_a_run();

  add = parser.section("Images");
  add("min-pixels", options.images.min_pixels,
      "Smaller images are enlarged to this area (default: the model's)")
      .within(1, 1e8);
  add("max-pixels", options.images.max_pixels, "Larger images are shrunk to this area (default: the model's)")
      .within(1, 1e8);
  add("allow-image-urls", options.images.allows_urls, "Fetch images that are given as http or https URLs");
}

void declare_template(Parser& parser, TextOptions& options) {
  auto add = parser.section("Text");
  add("system", options.system, "System prompt for rows that have none");
  add("apply-chat-template-kwargs", options.template_variables, "Variables for the chat template");
  add("enable-thinking", options.enable_thinking, "Set the chat template's enable_thinking variable");
}

void declare_text(Parser& parser, TextOptions& options) {
  declare_template(parser, options);
  auto add = parser.section("Text");
  add("apply-chat-template", options.apply_chat_template, "Use the model's chat template, where it has one");
  add("plain-text-prompts", options.leaves_texts_plain,
      R"(Leave the template out for a "prompt" that is text, and not messages)");
  add("eos-token", options.end_token,
      "A token that also ends answers, and that ends rows with no chat template");
  add("model-name", options.placeholders.name,
      "Replaces {{NAME}} in the rows; with two values, the first is for rows in Chinese");
  add("model-author", options.placeholders.author, "Replaces {{AUTHOR}} in the same way");
  add("data-encoding", options.encoding,
      "Encoding of data files that are not UTF-8 or UTF-16, such as gbk or cp1252");
  add("skip-bad-rows", options.skip_bad_rows, "Count and skip bad rows instead of refusing them");
  add("data-seed", options.data_seed, "Seed that chooses the rows for #N").within(0, 4294967295.0);
  add("rules-version", options.rules_version,
      "Version of the rules for reading data and of the defaults; a resumed run keeps its own")
      .within(1, kRulesVersion)
      .fixed_for_a_run();
}

void declare_micro_batches(Parser& parser, Sizes& sizes) {
  auto add =
      parser.section("Micro-batches (they change only rounding; set one to reproduce a run bit for bit)");
  add("micro-batch-size", sizes.micro_batch_samples, "Maximum samples per forward pass").at_least(1);
  add("max-tokens-per-gpu", sizes.micro_batch_tokens,
      "Maximum tokens per forward pass (default: as many as fit)")
      .at_least(1);
}

void declare_device(Parser& parser, DeviceOptions& options) {
  auto add = parser.section("Device");
  add("device", options.device, "Kind of device to run on").one_of({"auto", "cpu", "cuda", "npu"});
  add("dtype", options.dtype,
      "Data type of weights and activations; auto is bfloat16 on accelerators and float32 on CPU")
      .one_of(dtype_choices());
  add("require-fused-kernels", options.requires_fused_kernels,
      "Refuse the job if a fused kernel is missing or wrong, instead of using slower reference code");
  std::vector<std::string> kernel_ids{"all"};
  for (const KernelSlot& slot : kernel_slots()) kernel_ids.push_back(slot.id());
  add("disable-kernels", options.disabled_kernels,
      "Use the reference code instead of these kernels; graphs turns off graph replay")
      .one_of(kernel_ids);
  add("threads", options.threads, "CPU threads per rank (default: the cores, divided among the ranks)")
      .within(1, 4096)
      .per_host();

  add = parser.section("Ranks");
  add("nproc-per-node", options.ranks_per_host,
      "Ranks per host (default: NPROC_PER_NODE, else one per accelerator, else 1)")
      .within(1, 4096)
      .per_host();
  add("nnodes", options.hosts,
      "Number of hosts; run the same command on each (default: NNODES or the cluster's variable, else 1)")
      .within(1, kMostRanks);
  add("devices-per-node", options.devices_per_host,
      "Devices per host; with --resource, this decides the number of hosts")
      .at_least(1);
  add("node-rank", options.host_index,
      "This host's number, from 0 (default: NODE_RANK, or the cluster's variable)")
      .at_least(0)
      .per_host();
  add("master-addr", options.master_address,
      "The address of host 0 (default: MASTER_ADDR, or the cluster's first host)")
      .per_host();
  add("master-port", options.master_port, "A free port on host 0 (default: MASTER_PORT, else 29500)")
      .within(1, 65535)
      .per_host();
  add("distributed-timeout-minutes", options.timeout_minutes,
      "End the job when a rank is silent, or none makes progress, for this long")
      .above(0)
      .at_most(1e6);
  add("max-restarts", options.max_restarts,
      "How many times to restart from the last checkpoint after a failure")
      .at_least(0);
  add("ray-address", options.ray_address,
      "Place the ranks on this Ray cluster: HOST:PORT, auto, or local to start one");
  if (!parser.has("fully-async")) {
    add("fully-async", options.fully_async, "For grpo and distill only")
        .only_default("only grpo and distill both sample and train, so leave the option out");
  }

  add = parser.section("Layout (it does not change the result; the other ranks are data parallel)");
  add("tensor-model-parallel-size", options.layout.tensor, "Number of ranks that share each layer")
      .within(1, kMostRanks);
  add("pipeline-model-parallel-size", options.layout.pipeline, "Number of pipeline stages")
      .within(1, kMostRanks);
  add("context-parallel-size", options.layout.context,
      "Number of ranks that share each sample's tokens in training")
      .within(1, kMostRanks);
  add("expert-model-parallel-size", options.layout.expert, "Number of ranks per stage that share the experts")
      .within(1, kMostRanks);
  add("decoder-first-pipeline-num-layers", options.layout.first_stage_layers,
      "Layers in the first pipeline stage; 0 for an even split")
      .within(0, 1e6);
  add("decoder-last-pipeline-num-layers", options.layout.last_stage_layers,
      "Layers in the last pipeline stage; 0 for an even split")
      .within(0, 1e6);
  add("sequence-parallel", options.sequence_parallel,
      "Has no effect, because tensor parallelism always includes sequence parallelism");
  add("optimizer-cpu-offload", options.offloads_optimizer,
      "Keep the optimizer's state in host memory, and run its step on the CPU");
}

}  // namespace onefold
