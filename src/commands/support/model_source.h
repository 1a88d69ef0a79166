#pragma once

#include "checkpoint/adapter.h"
#include "checkpoint/export.h"
#include "commands/support/options.h"
#include "data/encoder.h"
#include "data/rows.h"
#include "device/backend.h"

namespace onefold {

struct ModelOptions {
  void declare(Options& options);

  std::string model;
  std::string adapter;
  bool random_init = false;
  int64_t seed = 42;
};

// The values of --dtype; "auto" parses as none.
std::vector<std::string> dtype_choices();
std::optional<DType> parse_dtype(const std::string& choice);

struct DeviceOptions {
  void declare(Options& options);
  // Also settles `dtype`.
  BackendScope open(const ModelSpec& spec);

  std::string device = "auto";
  std::string dtype = "auto";
  std::optional<int64_t> threads;
  bool sequence_parallel = false;
  // The values of the options that have only one.
  int64_t one = 1;
  int64_t zero = 0;
  bool off = false;
};

struct TextOptions {
  void declare(Options& options);
  BadRows bad_rows() const { return skip_bad_rows ? BadRows::kSkip : BadRows::kRefuseAndOfferSkip; }

  std::string system;
  bool apply_chat_template = true;
  Json template_variables = Json::object();
  std::optional<bool> enable_thinking;
  bool skip_bad_rows = false;
};

void warn_beyond_context(const ModelSpec& spec, int64_t longest_sequence);

// The model, and any adapter, that a command was pointed at, on disk or on the hub.
class ModelSource {
 public:
  ModelSource(const ModelOptions& options, Host& host, bool with_weights = true);

  const ModelSpec& spec() const { return pretrained_.spec(); }
  const Pretrained& pretrained() const { return pretrained_; }
  // How an adapter's config names this model.
  const std::string& name() const { return name_; }
  std::optional<LoraSpec> adapter_spec() const;
  std::optional<DType> adapter_dtype() const {
    return adapter_ ? std::optional(adapter_->dtype()) : std::nullopt;
  }

  Encoder make_encoder(const TextOptions& text) const;

  // With `lora`, the model's adapter starts from --adapter, or else from new values. Without, --adapter is
  // merged.
  std::unique_ptr<Decoder> load(const std::optional<LoraSpec>& lora, Trainable trainable);
  // For sampling and scoring.
  std::unique_ptr<Decoder> load_frozen() { return load(adapter_spec(), Trainable::kNothing); }

  // Tensors outside the decoder, which load() found and an export carries over.
  const std::vector<std::string>& carried() const { return carried_; }
  // With any adapter merged.
  void export_model(const Decoder& model, const fs::path& folder) const;
  void export_adapter(const Decoder& model, const fs::path& folder) const;

 private:
  Export contents_of(const Decoder& model) const;

  ModelOptions options_;
  Host& host_;
  std::string name_;
  Pretrained pretrained_;
  std::optional<PeftAdapter> adapter_;
  std::vector<std::string> carried_;
};

}  // namespace onefold
