#pragma once

#include "checkpoint/adapter.h"
#include "checkpoint/export.h"
#include "checkpoint/pretrained_weights.h"
#include "cli/command_line.h"
#include "data/bad_rows.h"
#include "data/encoder.h"
#include "device/backend.h"
#include "host/files.h"

namespace onefold {

// What a command needs a model's head to give.
enum class Head : uint8_t { kLogits, kScore, kScoreOrNew, kAny };

struct ImageOptions {
  bool trains_any() const { return !freezes_blocks || !freezes_mergers; }

  std::optional<int64_t> min_pixels;
  std::optional<int64_t> max_pixels;
  bool allows_urls = false;
  bool freezes_blocks = true;
  bool freezes_mergers = true;
  bool is_off = false;
};

struct ModelOptions {
  std::string model;
  std::string adapter;
  std::string hub = "auto";
  std::string rope_scaling;
  std::optional<int64_t> context;
  bool random_init = false;
  int64_t seed = 42;
  Head head = Head::kLogits;
  std::string option = "--model";  // that named it
  ImageOptions images;
};

struct TextOptions {
  BadRows bad_rows() const { return skip_bad_rows ? BadRows::kSkip : BadRows::kRefuseAndOfferSkip; }
  bool has_first_rules() const { return rules_version == 1; }
  // Earlier runs read only text, and trained what the template printed of a whole conversation.
  bool has_third_rules() const { return rules_version >= 3; }

  std::string system;
  bool apply_chat_template = true;
  Json template_variables = Json::object();
  std::optional<bool> enable_thinking;
  bool skip_bad_rows = false;
  std::string encoding;
  Placeholders placeholders;
  int64_t data_seed = kUsualDataSeed;
  int64_t rules_version = kRulesVersion;
  std::string end_token;
  bool leaves_texts_plain = false;
};

// The model, and any adapter, that a command was pointed at, on disk or on the hub.
class ModelSource {
 public:
  ModelSource(const ModelOptions& options, Files& files, bool with_weights = true);

  const ModelOptions& options() const { return options_; }
  const ModelSpec& spec() const { return pretrained_.spec(); }
  const Pretrained& pretrained() const { return pretrained_; }

  std::optional<LoraSpec> adapter_spec() const;
  std::optional<DType> adapter_dtype() const {
    return adapter_ ? std::optional(adapter_->dtype()) : std::nullopt;
  }

  ImageRules image_rules() const;
  // From now on the spec has the vision tower. That is so from the start where the options train it, or the
  // adapter adapts it.
  void see_images();
  bool has_weights_of_a_tower() const;
  // For a Decoder of this spec.
  ImageStores image_stores();

  Encoder make_encoder(const TextOptions& text, std::optional<int64_t> most_tokens = {}) const;
  // It finds data sets on the model's hub.
  RowAccess row_access(const TextOptions& text) const;
  // Of the config, the adapter and a sample of the weights, to tell whether two hosts have the same files.
  std::string fingerprint() const;

  // Of all of --adapter; empty without one.
  std::string adapter_digest() const;
  // Empty without one.
  fs::path adapter_folder() const { return adapter_ ? adapter_->folder() : fs::path(); }

  // Without any adapter.
  WeightSource base_weights_for(const Decoder& model);
  // An adapter of `model` starts from --adapter, or else from new values. If it has none, --adapter is
  // merged.
  WeightSource weights_for(const Decoder& model);
  // For a frozen copy, with --adapter merged.
  WeightSource merged_weights() { return weights_for(Decoder::outline(spec(), std::nullopt)); }
  // This rank's shards.
  std::unique_ptr<Decoder> load(const std::optional<LoraSpec>& lora, Trainable trainable, const Mesh& mesh);
  // An export of `model` in this source's image, with weights_for(model).
  Export describe(const Decoder& model, DType dtype);

 private:
  void fit_context(const fs::path& adapter);
  void fit_head(const fs::path& adapter);

  ModelOptions options_;
  Files& files_;
  std::string name_;  // as an adapter's config gives it
  Pretrained pretrained_;
  std::optional<PeftAdapter> adapter_;
  ImageStores images_;
  std::optional<PretrainedWeights> weights_;  // opened on first use
};

}  // namespace onefold
