#include "run/model_source.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "cli/option.h"
#include "model/families/vision.h"

namespace onefold {
namespace {

void check_hub_is_known(const std::string& hub) {
  if (hub == "none") refuse("no hub is named; pass --hub huggingface or --hub modelscope");
}

fs::path locate(std::string_view option, const std::string& name, const std::string& hub, Files& files,
                bool with_weights) {
  if (fs::exists(name)) return name;
  if (!could_be_hub_id(name))
    refuse("{} {} does not exist; pass a folder, or a hub id such as Qwen/Qwen3-0.6B", option, name);
  try {
    check_hub_is_known(hub);
    return files.download_model(hub, name, with_weights);
  } catch (const Refusal& error) {
    refuse("{} {} is no local folder, and {}", option, name, error.what());
  }
}

WeightSource with_score_head(WeightSource others, WeightSource head) {
  return [others = std::move(others), head = std::move(head)](const ParameterSpec& parameter,
                                                              const Region& region) {
    return (parameter.name == kScoreName ? head : others)(parameter, region);
  };
}

}  // namespace

ModelSource::ModelSource(const ModelOptions& options, Files& files, bool with_weights)
    : options_(options),
      files_(files),
      name_(with_absolute_path(options.model)),
      pretrained_(
          locate(options.option, options.model, options.hub, files, with_weights && !options.random_init)) {
  const fs::path adapter =
      options.adapter.empty() ? fs::path() : locate("--adapter", options.adapter, options.hub, files, true);
  fit_context(adapter);
  fit_head(adapter);
  if (const ImageOptions& images = options.images; images.max_pixels && images.min_pixels > images.max_pixels)
    refuse("--min-pixels is above --max-pixels; lower it");
  if (options.images.trains_any() || (!adapter.empty() && adapts_the_tower(adapter))) see_images();
  if (!adapter.empty()) adapter_.emplace(adapter, spec());
}

ImageRules ModelSource::image_rules() const try {
  const ImageOptions& given = options_.images;
  if (given.is_off) refuse("this job reads only text");
  const VisionSpec vision = pretrained_.vision();
  const Json settings = pretrained_.preprocessor();
  ImageRules rules = read_image_rules(settings.is_null() ? usual_preprocessor() : settings, vision);
  rules.min_pixels = given.min_pixels.value_or(rules.min_pixels);
  rules.max_pixels = given.max_pixels.value_or(rules.max_pixels);
  rules.allows_urls = given.allows_urls;
  return rules;
} catch (const Refusal& error) {
  // It concerns only a job that has images.
  return {.obstacle = error.what()};
}

void ModelSource::see_images() {
  if (spec().vision) return;
  try {
    pretrained_.add_tower(!options_.images.freezes_blocks, !options_.images.freezes_mergers);
  } catch (const Refusal& error) {
    refuse("{} {} is needed with its vision tower, and {}", options_.option, options_.model, error.what());
  }
  if (!pretrained_.folder().empty() && pretrained_.preprocessor().is_null())
    warn("{} has no preprocessor_config.json, so images are prepared as for the published Qwen3.5",
         options_.model);
  weights_.reset();
}

bool ModelSource::has_weights_of_a_tower() const {
  return options_.random_init || std::ranges::any_of(pretrained_.open_weights().names(), is_of_vision);
}

ImageStores ModelSource::image_stores() {
  if (spec().vision && !images_.pixels)
    images_ = {std::make_shared<PixelLoader>(files_.image_codec()), std::make_shared<FeatureCache>()};
  return images_;
}

// An adapter has no config of its own, and means something else without the scaling that it was trained with.
void ModelSource::fit_context(const fs::path& adapter) {
  std::string scaling = options_.rope_scaling;
  if (scaling.empty() && !adapter.empty() && fs::exists(adapter / kBaseRecordFile)) {
    if (const Json recorded = member(read_json_object(adapter / kBaseRecordFile), "rope_scaling");
        !recorded.is_null()) {
      scaling = to_text(recorded);
      note("rope     {}, as the adapter was trained", scaling);
    }
  }
  pretrained_.set_context(scaling, options_.context);
}

void ModelSource::fit_head(const fs::path& adapter) {
  const Head head = options_.head;
  if (spec().is_reward_model) {
    if (head != Head::kLogits) return;
    refuse("{} {} is a reward model, which gives scores and no text; use it as grpo's --reward-model",
           options_.option, options_.model);
  }
  if (head == Head::kScore) {
    refuse("{} {} is no sequence classifier; train one from it with onefold rm", options_.option,
           options_.model);
  }
  if (head != Head::kScoreOrNew && (head != Head::kAny || adapter.empty() || !is_of_a_reward_model(adapter)))
    return;
  const Encoder encoder = make_encoder({.apply_chat_template = false});
  std::optional<TokenId> padding =
      encoder.has_tokenizer() ? encoder.tokenizer().padding_token() : std::nullopt;
  if (!padding) padding = pretrained_.padding_token();
  pretrained_.add_score_head(padding ? padding : encoder.usual_end_token());
}

std::optional<LoraSpec> ModelSource::adapter_spec() const {
  return adapter_ ? std::optional(adapter_->spec()) : std::nullopt;
}

Encoder ModelSource::make_encoder(const TextOptions& text, std::optional<int64_t> most_tokens) const {
  EncoderConfig config{
      spec().vocabulary,
      pretrained_.end_tokens(),
      text.apply_chat_template,
      text.template_variables,
      text.system,
      most_tokens,
      /*checks_tool_calls=*/!text.has_first_rules(),
      {text.has_third_rules()
           ? image_rules()
           : ImageRules{.obstacle = "a run begun under this --rules-version reads only text"},
       [&files = files_]() -> ImageCodec& { return files.image_codec(); }}};
  config.trains_as_prompted = text.has_third_rules();
  config.leaves_texts_plain = text.leaves_texts_plain;
  config.end_token = text.end_token;
  if (text.enable_thinking) config.template_variables["enable_thinking"] = *text.enable_thinking;
  return {pretrained_.has_tokenizer() ? files_.load_tokenizer(pretrained_.folder(), !text.has_first_rules())
                                      : nullptr,
          std::move(config)};
}

RowAccess ModelSource::row_access(const TextOptions& text) const {
  if (std::max(text.placeholders.name.size(), text.placeholders.author.size()) > 2)
    refuse("--model-name and --model-author take one value or two; quote a value that has spaces");
  return {.open = [this](const fs::path& path, const Json& hints) { return files_.open_data(path, hints); },
          .files_on_hub =
              [this](const std::string& id) {
                check_hub_is_known(options_.hub);
                return files_.download_data(options_.hub, id);
              },
          .encoding = text.encoding,
          .placeholders = text.placeholders,
          .sample_seed = text.has_first_rules() ? std::nullopt : std::optional(text.data_seed)};
}

std::string ModelSource::fingerprint() const {
  Checksum checksum;
  checksum.add(pretrained_.config().dump());
  if (!options_.random_init) checksum.add(pretrained_.open_weights().fingerprint());
  if (adapter_)
    checksum.add(adapter_config(adapter_->spec(), spec(), "").dump()).add(adapter_->files().fingerprint());
  return checksum.hex();
}

std::string ModelSource::adapter_digest() const {
  if (!adapter_) return "";
  return formatted("{} {}", adapter_->spec().scale(),
                   file_checksum(adapter_->folder() / kAdapterWeightsFile));
}

WeightSource ModelSource::base_weights_for(const Decoder& model) {
  if (!options_.random_init && !weights_) weights_.emplace(pretrained_, model);
  WeightSource drawn = random_weights(options_.seed, spec().initializer_range);
  if (!weights_) return drawn;
  return pretrained_.has_new_score_head() ? with_score_head(weights_->source(), drawn) : weights_->source();
}

WeightSource ModelSource::weights_for(const Decoder& model) {
  const WeightSource drawn = random_weights(options_.seed, spec().initializer_range);
  WeightSource base = base_weights_for(model);
  if (adapter_ && adapter_->has_score_head()) base = with_score_head(base, adapter_->source());
  if (adapter_ && !model.lora()) return with_adapter_merged(base, adapter_->source(), adapter_->spec());
  return [base, factors = adapter_ ? adapter_->source() : drawn](const ParameterSpec& parameter,
                                                                 const Region& region) {
    return (parameter.kind != ParameterKind::kAdapter || parameter.name == kScoreName ? base : factors)(
        parameter, region);
  };
}

std::unique_ptr<Decoder> ModelSource::load(const std::optional<LoraSpec>& lora, Trainable trainable,
                                           const Mesh& mesh) {
  auto model = std::make_unique<Decoder>(spec(), lora, trainable, Placement{mesh}, image_stores());
  model->parameters().load(weights_for(*model));
  return model;
}

Export ModelSource::describe(const Decoder& model, DType dtype) {
  Export contents{model, weights_for(model), pretrained_, dtype, Naming::usual_for(spec())};
  contents.rope_override = pretrained_.rope_override();
  if (weights_) {
    contents.naming = weights_->naming();
    contents.carried = weights_->carried_tensors();
  }
  if (const auto& lora = model.lora()) contents.adapter_config = adapter_config(*lora, spec(), name_);
  return contents;
}

}  // namespace onefold
