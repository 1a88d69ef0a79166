#include "model/footprint.h"

#include <algorithm>

#include "device/recurrent_layout.h"

namespace onefold {
namespace {

constexpr int64_t kFp32 = sizeof(float);
constexpr int64_t kCopiesOfLogits = 3;

int64_t query_width(const ModelSpec& spec) { return spec.heads * spec.head_size; }
int64_t kv_width(const ModelSpec& spec) { return spec.kv_heads * spec.head_size; }

// The width of all the SwiGLUs that a token passes in a layer.
int64_t active_width(const ModelSpec& spec, const LayerSpec& layer) {
  return layer.has_experts ? (spec.experts.per_token * spec.experts.width) + spec.experts.shared_width
                           : spec.feed_forward;
}

}  // namespace

int64_t Footprint::own_conv_channels() const { return spec_.delta_net.channels() / tensor_; }

int64_t Footprint::kept_bytes(const LayerSpec& layer) const {
  // A fused norm keeps only its input.
  const int64_t norm = spec_.zero_centered_norms ? kFp32 : element_size_;
  const int64_t gathered = 2 * spec_.hidden * element_size_;
  int64_t divided = (2 * spec_.hidden * norm) + (3 * active_width(spec_, layer) * element_size_);
  if (layer.has_experts) {
    divided += ((2 * spec_.experts.per_token * element_size_) + kFp32) * spec_.hidden;
  }
  if (layer.mixer == Mixer::kDeltaNet) {
    divided += ((2 * spec_.delta_net.channels()) + (3 * spec_.delta_net.value_width())) * element_size_;
    // The delta rule's states and inverses. Its kernel keeps more kinds, in half the bytes.
    const DeltaNetSpec& sizes = spec_.delta_net;
    divided += sizes.value_heads *
               ((sizes.key_size * sizes.value_size / kDeltaChunkTokens) + kDeltaChunkTokens) * kFp32;
  } else {
    const int64_t keys = own_kv_heads() * tensor_ * spec_.head_size;
    divided += (((spec_.gated_attention ? 5 : 2) * query_width(spec_)) + (2 * keys)) * element_size_;
    if (spec_.query_key_norm) divided += (query_width(spec_) + keys) * norm;
  }
  return gathered + (divided / tensor_);
}

int64_t Footprint::working_bytes(const LayerSpec& layer, bool fuses_delta_rule) const {
  if (layer.mixer != Mixer::kDeltaNet || fuses_delta_rule) return kept_bytes(layer);
  // By batched products, the delta rule has about this many fp32 values per head, as vectors, rows of a
  // chunk, and states.
  const DeltaNetSpec& sizes = spec_.delta_net;
  const int64_t per_head = (8 * (sizes.key_size + sizes.value_size)) + (12 * kDeltaChunkTokens) +
                           (sizes.key_size * sizes.value_size / 32);
  return kept_bytes(layer) + (sizes.value_heads * per_head * kFp32 / tensor_);
}

int64_t Footprint::head_bytes(int64_t rows) const {
  return kCopiesOfLogits * std::min(rows, head_chunk_rows(spec_)) * spec_.head_outputs() * kFp32 / tensor_;
}

int64_t Footprint::trained_head_bytes(int64_t rows, bool fuses_logprobs) const {
  const auto [chunk, span] = HeadSteps(spec_, element_size_, tensor_);
  const int64_t kept = span > chunk && rows > chunk ? std::min(rows, span) * element_size_ : 0;
  return ((kCopiesOfLogits * std::min(rows, chunk) * (fuses_logprobs ? element_size_ : kFp32)) + kept) *
         spec_.head_outputs() / tensor_;
}

// The experts' rows are not divided, since any rank may get them all.
int64_t Footprint::step_bytes() const {
  const int64_t routed = spec_.experts.per_token * ((2 * spec_.hidden) + (3 * spec_.experts.width));
  int64_t most = 0;
  for (const LayerSpec& layer : spec_.layers) most = std::max(most, kept_bytes(layer));
  return most + (routed * element_size_);
}

int64_t Footprint::kv_bytes_per_token() const {
  return spec_.layers_with(Mixer::kAttention) * 2 * own_kv_heads() * spec_.head_size * element_size_;
}

int64_t Footprint::state_bytes_per_sequence() const {
  const int64_t state = spec_.delta_net.value_width() * (spec_.delta_net.key_size + 1) * kFp32 / tensor_;
  const int64_t window = (spec_.delta_net.conv_width - 1) * own_conv_channels() * element_size_;
  return spec_.layers_with(Mixer::kDeltaNet) * (state + window);
}

int64_t token_unit(const ModelSpec& spec) {
  return spec.layers_with(Mixer::kDeltaNet) > 0 ? kDeltaChunkTokens : 1;
}

int64_t head_chunk_rows(const ModelSpec& spec) {
  return std::clamp<int64_t>((int64_t{1} << 26U) / spec.vocabulary, 1, kMostHeadRows);
}

double product_flops(const ModelSpec& spec, const ForwardWork& work) {
  int64_t outputs = 0;  // of products over the hidden size
  for (const LayerSpec& layer : spec.layers) {
    outputs += (3 * active_width(spec, layer)) + (layer.has_experts ? spec.experts.count : 0);
    outputs += layer.mixer == Mixer::kDeltaNet
                   ? spec.delta_net.channels() + (2 * spec.delta_net.value_width())
                   : ((spec.gated_attention ? 3 : 2) * query_width(spec)) + (2 * kv_width(spec));
  }
  return 2 * static_cast<double>(spec.hidden *
                                 ((work.tokens * outputs) + (work.scored_tokens * spec.head_outputs())));
}

double mixing_flops(const ModelSpec& spec, const ForwardWork& work) {
  const int64_t attention = 4 * work.attended_pairs * spec.layers_with(Mixer::kAttention) * query_width(spec);
  const int64_t recurrence = 6 * work.tokens * spec.layers_with(Mixer::kDeltaNet) *
                             spec.delta_net.value_width() * spec.delta_net.key_size;
  return static_cast<double>(attention + recurrence);
}

}  // namespace onefold
