#include "checkpoint/store.h"
#include "commands/commands.h"
#include "commands/options/shared_options.h"
#include "run/base_model.h"
#include "run/training_state.h"

namespace onefold {
namespace {

struct ExportOptions {
  void declare(Parser& parser) {
    auto add = parser.section("Source");
    add("load", checkpoint, "A checkpoint, or a run's folder for its newest one").names_a_path();
    add("model", model.model, "Base model of --adapter; with --load, the new location of the run's model")
        .names_a_path();
    add("adapter", model.adapter, "A PEFT adapter, to be merged into --model").names_a_path();
    add = parser.section("Result");
    add("output-dir", output, "A new or empty folder").required().names_a_path();
    add("merge-lora", merge, "From a LoRA checkpoint, write the merged model instead of the adapter");
    add("dtype", dtype, "Data type of the exported weights; auto is the one used in training")
        .one_of(dtype_choices());
  }

  std::string checkpoint;
  ModelOptions model{.head = Head::kAny};
  std::string output;
  bool merge = false;
  std::string dtype = "auto";
};

Checkpoint open_checkpoint(const fs::path& path) {
  if (fs::exists(path / "manifest.json")) return Checkpoint(path);
  auto newest =
      CheckpointStore(fs::exists(path / "checkpoints") ? path / "checkpoints" : path).newest_whole();
  if (!newest)
    refuse("--load {} holds no whole checkpoint; pass a run's folder, or one of its checkpoints/step-*",
           path.string());
  return std::move(*newest);
}

std::set<TokenId> stop_tokens_of(const fs::path& model, const Json& trained_with, Host& host) {
  const TextOptions text{.apply_chat_template = trained_with.at("apply_chat_template"),
                         .template_variables = trained_with.at("apply_chat_template_kwargs")};
  return ModelSource({.model = model, .head = Head::kAny}, host.files).make_encoder(text).stop_tokens();
}

void check_architecture(const Json& trained_config, const ModelSource& source, const std::string& name,
                        const std::string& remedy) {
  if (const std::string change = change_of_architecture(trained_config, source.pretrained().config());
      !change.empty())
    refuse("the config of {} differs from the one that was trained with, in {}; {}", name, change, remedy);
}

void export_checkpoint(const ExportOptions& options, const fs::path& output, Host& host) {
  const Checkpoint checkpoint = open_checkpoint(options.checkpoint);
  const Json& trained_with = checkpoint.state().at("options");
  const Json& adapter = member(checkpoint.state(), "adapter");
  const DType dtype =
      parse_dtype(options.dtype).value_or(parse_dtype(trained_with.at("dtype")).value_or(at::kFloat));
  Pretrained own_files(checkpoint.folder() / kCheckpointModelFolder);
  const ImageOptions images{.freezes_blocks = member_or(trained_with, "freeze_vit", true),
                            .freezes_mergers = member_or(trained_with, "freeze_aligner", true)};
  if (checkpoint.state().contains("has_tower"))
    own_files.add_tower(!images.freezes_blocks, !images.freezes_mergers);
  const Json& rope_override = member(checkpoint.state(), "rope_scaling");
  const ModelOptions base{.model = options.model.model.empty() ? trained_with.at("model").get<std::string>()
                                                               : options.model.model,
                          .rope_scaling = rope_override.is_null() ? "" : to_text(rope_override),
                          .context = rope_override.is_null()
                                         ? std::nullopt
                                         : std::optional(member_or(trained_with, "max_model_len",
                                                                   own_files.spec().max_positions)),
                          .random_init = trained_with.at("random_init"),
                          .seed = trained_with.at("seed"),
                          .head = own_files.spec().is_reward_model ? Head::kScoreOrNew : Head::kLogits,
                          .images = images};
  std::optional<LoraSpec> lora;
  if (!adapter.is_null()) {
    lora = lora_from_config(adapter);
    lora->modules = modules_of(adapter, own_files.spec());
  }
  const ParameterKind trained = lora ? ParameterKind::kAdapter : ParameterKind::kBase;

  const Decoder model = Decoder::outline(own_files.spec(), lora);
  const WeightSource saved = saved_weights(checkpoint, model.parameters(), trained);

  const std::set<TokenId> stop_tokens = stop_tokens_of(own_files.folder(), trained_with, host);

  // The base model is read only for what the checkpoint lacks.
  if (lora ? options.merge : !checkpoint.state().at("carried").empty()) {
    ModelSource source(base, host.files);
    if (own_files.spec().vision) source.see_images();
    check_architecture(own_files.config(), source, base.model, "pass that model as --model");
    Export contents = source.describe(model, dtype);
    contents.stop_tokens = stop_tokens;
    if (lora && !is_of_base(checkpoint.state(), base_digest(source, model), source, model)) {
      refuse("{} has other weights than the adapter was trained on; pass that model as --model", base.model);
    }
    contents.weights = [&, original = contents.weights](const ParameterSpec& parameter,
                                                        const Region& region) {
      return (!lora || parameter.kind == trained ? saved : original)(parameter, region);
    };
    export_model(output, contents);
    return;
  }
  const Export contents{model,
                        saved,
                        own_files,
                        dtype,
                        Naming::from_json(checkpoint.state().at("naming")),
                        {},
                        adapter,
                        stop_tokens,
                        member_or<std::string>(checkpoint.state(), "base_digest", ""),
                        rope_override};
  if (lora) {
    export_adapter(output, contents);
  } else {
    export_model(output, contents);
  }
}

void export_merged(const ExportOptions& options, const fs::path& output, Host& host) {
  ModelSource source(options.model, host.files);
  const DType trained_in = source.adapter_dtype() == at::kBFloat16 ? at::kBFloat16 : at::kFloat;
  const Decoder model = Decoder::outline(source.spec(), source.adapter_spec());
  if (const fs::path path = source.adapter_folder() / kBaseRecordFile; fs::exists(path)) {
    const Json record = read_json_object(path);
    const std::string remedy =
        "pass that model as --model, or to merge into this one all the same, delete " + path.string();
    check_architecture(member(record, "config"), source, options.model.model, remedy);
    if (member(record, "weights") != base_digest(source, model))
      refuse("{} has other weights than the adapter was trained on; {}", options.model.model, remedy);
  }
  Export contents = source.describe(model, parse_dtype(options.dtype).value_or(trained_in));
  contents.stop_tokens = source.make_encoder({}).stop_tokens();
  export_model(output, contents);
}

}  // namespace

void run_export(const Arguments& arguments, Host& host) {
  const auto [options, line] = parse<ExportOptions>(
      {"export", "--load runs/sft/checkpoints/step-000120 --output-dir my-model"}, arguments, host.files);

  const bool from_checkpoint = !options.checkpoint.empty();
  if (from_checkpoint != options.model.adapter.empty() || (!from_checkpoint && options.model.model.empty())) {
    refuse("say what to export: either --load CHECKPOINT, or --model MODEL with --adapter ADAPTER");
  }
  const fs::path output = fs::weakly_canonical(fs::absolute(options.output) / "x").parent_path();
  if (fs::exists(output) && (!fs::is_directory(output) || !fs::is_empty(output))) {
    refuse("--output-dir {} is not empty; choose a new folder", options.output);
  }
  (from_checkpoint ? export_checkpoint : export_merged)(options, output, host);
  host.console.emit({{"output_dir", output.string()}}, "wrote " + options.output);
}

}  // namespace onefold
