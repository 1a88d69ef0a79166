#include "commands/support/memory_plan.h"

#include <limits>

#include "base/error.h"
#include "base/log.h"
#include "device/backend.h"

namespace onefold {
namespace {

// The rest is left to fragmentation, the runtime and other processes.
constexpr int64_t kUsablePercent = 85;

}  // namespace

MemoryPlan::MemoryPlan(const ModelSpec& spec, const std::optional<LoraSpec>& lora, Trainable trainable,
                       bool with_reference)
    : spec_(spec), element_size_(static_cast<int64_t>(c10::elementSize(backend().dtype()))) {
  const Decoder outline(spec, lora, trainable, {.shapes_only = true});
  for (const Parameter& parameter : outline.parameters()) {
    parameters_ += parameter.master.numel();
    if (parameter.trainable()) trained_parameters_ += parameter.master.numel();
  }
  const int64_t fp32_bytes = trained_parameters_ * int64_t{sizeof(float)};
  purposes_ = {{"weights", parameters_ * element_size_},
               {"reference", with_reference ? parameters_ * element_size_ : 0},
               {"master weights", backend().dtype() == at::kFloat ? 0 : fp32_bytes},
               {"gradients", fp32_bytes},
               {"optimizer", 2 * fp32_bytes}};
  int64_t held = 0;
  for (const auto& purpose : purposes_) held += purpose.second;
  const int64_t total = backend().total_memory();
  if (held > total) {
    refuse("the weights{} need {}, and the device has {}; use {}a smaller model",
           fp32_bytes > 0 ? " and their training state" : "", byte_size(held), byte_size(total),
           trainable == Trainable::kBase ? "--train-type lora or " : "");
  }
  purposes_.emplace_back("logits up to", head_bytes(spec));
  spare_bytes_ = std::max<int64_t>(0, (total / 100 * kUsablePercent) - held - head_bytes(spec));
}

int64_t MemoryPlan::batch_tokens(Activations activations) const {
  const int64_t fitting = spare_bytes_ / activation_bytes_per_token(spec_, element_size_, activations);
  return std::clamp<int64_t>(fitting, 1, backend().tuning().batch_tokens);
}

int64_t MemoryPlan::kv_pool_tokens(int64_t answers_per_prompt) const {
  const int64_t prefill_bytes = batch_tokens(Activations::kForwardOnly) *
                                activation_bytes_per_token(spec_, element_size_, Activations::kForwardOnly);
  // Without a paged kernel, decoding gathers one layer's pages, and a prompt's once for each answer.
  const int64_t gathered_layers = backend().kernels().paged_decode ? 1 : answers_per_prompt;
  const int64_t token_bytes =
      kv_bytes_per_token(spec_, element_size_) * (spec_.layers + gathered_layers) / spec_.layers;
  return std::max<int64_t>(0, spare_bytes_ - prefill_bytes) / token_bytes;
}

void MemoryPlan::add_activations(int64_t tokens, Activations activations) {
  const int64_t bytes = tokens * activation_bytes_per_token(spec_, element_size_, activations);
  purposes_.emplace_back("activations", bytes);
  if (bytes > spare_bytes_) {
    warn("a pass of {} tokens needs about {}, and {} is spare; lower the length or the micro-batch{}", tokens,
         byte_size(bytes), byte_size(spare_bytes_),
         activations == Activations::kKept ? ", or pass --recompute-granularity full" : "");
  }
}

void MemoryPlan::add_kv_pool(int64_t tokens) {
  purposes_.emplace_back("KV pool", tokens * kv_bytes_per_token(spec_, element_size_));
}

void MemoryPlan::report() const {
  note("model    {}, {} layers, {:.1f}M parameters{}", spec_.family, spec_.layers, ratio(parameters_, 1e6),
       trained_parameters_ > 0 ? formatted(", {:.2f}M trained", ratio(trained_parameters_, 1e6)) : "");
  std::vector<std::string> parts;
  for (const auto& [purpose, bytes] : purposes_) {
    if (bytes > 0) parts.push_back(purpose + " " + byte_size(bytes));
  }
  note("memory   {}; the device has {}", joined(parts, ", "), byte_size(backend().total_memory()));
}

void BatchOptions::declare(Options& options) {
  options.section("Micro-batches (they do not change the result)");
  options.add("micro-batch-size", micro_batch_size, "The most samples in a forward pass").at_least(1);
  options.add("max-tokens-per-gpu", max_tokens, "The most tokens in a forward pass (default: chosen to fit)")
      .at_least(1);
}

MicroBatchLimit BatchOptions::settle(const MemoryPlan& memory, Activations activations) {
  if (!max_tokens && !micro_batch_size) max_tokens = memory.batch_tokens(activations);
  return {max_tokens.value_or(std::numeric_limits<int64_t>::max()), micro_batch_size};
}

}  // namespace onefold
