#include "model/footprint.h"

#include <algorithm>

#include "device/recurrent_layout.h"
#include "model/block.h"

namespace onefold {
namespace {

constexpr int64_t kCopiesOfLogits = 3;

}  // namespace

Cost Footprint::cost(const LayerSpec& layer) const { return Block::cost(spec_, layer, sharding_); }

int64_t Footprint::kept_bytes(const LayerSpec& layer) const {
  const Cost own = cost(layer);
  return (own.repeated_bytes + (own.divided_bytes / sharding_.tensor)) / sharding_.context;
}

int64_t Footprint::working_bytes(const LayerSpec& layer, bool fuses_delta_rule) const {
  return kept_bytes(layer) +
         (fuses_delta_rule ? 0 : cost(layer).unfused_bytes / (sharding_.tensor * sharding_.context));
}

int64_t Footprint::copied_key_bytes() const {
  const AttentionSpec& attention = spec_.attention();
  const int64_t heads =
      std::lcm(sharding_.own_kv_heads(attention.kv_heads), sharding_.context) / sharding_.context;
  return spec_.layers_with(Mixer::kAttention) * 2 * heads * attention.head_size * sharding_.element_size;
}

int64_t Footprint::head_bytes(int64_t rows) const {
  return kCopiesOfLogits * std::min(rows, head_chunk_rows(spec_)) * spec_.head_outputs() * kFp32Bytes /
         sharding_.tensor;
}

int64_t Footprint::trained_head_bytes(int64_t rows, bool fuses_logprobs) const {
  const auto [element_size, tensor, context] = sharding_;
  const int64_t own = ceil_div(rows, context);
  const auto [chunk, span] = HeadSteps(spec_, element_size, tensor);
  const int64_t kept = span > chunk && own > chunk ? std::min(own, span) * element_size : 0;
  return ((kCopiesOfLogits * std::min(own, chunk) * (fuses_logprobs ? element_size : kFp32Bytes)) + kept) *
         spec_.head_outputs() / tensor;
}

// The experts' rows are not divided, since any rank may get them all.
int64_t Footprint::step_bytes() const {
  const int64_t routed = spec_.experts.per_token * ((2 * spec_.hidden) + (3 * spec_.experts.width));
  int64_t most = 0;
  for (const LayerSpec& layer : spec_.layers) most = std::max(most, kept_bytes(layer));
  return most + (routed * sharding_.element_size);
}

int64_t Footprint::kv_bytes(int64_t tokens, int64_t within_windows) const {
  int64_t bytes = 0;
  for (const LayerSpec& layer : spec_.layers)
    bytes += cost(layer).cached_bytes * (layer.attention.window > 0 ? within_windows : tokens);
  return bytes;
}

int64_t Footprint::state_bytes_per_sequence() const {
  int64_t bytes = 0;
  for (const LayerSpec& layer : spec_.layers) bytes += cost(layer).state_bytes;
  return bytes;
}

int64_t token_unit(const ModelSpec& spec) {
  return spec.layers_with(Mixer::kDeltaNet) > 0 ? kDeltaChunkTokens : 1;
}

int64_t head_chunk_rows(const ModelSpec& spec) {
  return std::clamp<int64_t>((int64_t{1} << 26U) / spec.vocabulary, 1, kMostHeadRows);
}

double product_flops(const ModelSpec& spec, const ForwardWork& work) {
  int64_t weights = 0;
  for (const LayerSpec& layer : spec.layers) weights += Block::cost(spec, layer, {}).weights;
  return 2 * static_cast<double>((work.tokens * weights) +
                                 (work.scored_tokens * spec.hidden * spec.head_outputs()));
}

double mixing_flops(const ModelSpec& spec, const ForwardWork& work) {
  double flops = 0;
  for (const LayerSpec& layer : spec.layers) {
    const Cost cost = Block::cost(spec, layer, {});
    const int64_t window = layer.attention.window;
    // At most: the first tokens of a sample see fewer keys.
    const int64_t pairs =
        window > 0 ? std::min(work.attended_pairs, work.tokens * window) : work.attended_pairs;
    flops += static_cast<double>((pairs * cost.flops_per_key) + (work.tokens * cost.recurrence_flops));
  }
  return flops;
}

}  // namespace onefold
