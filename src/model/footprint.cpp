#include "model/footprint.h"

#include <algorithm>

namespace onefold {
namespace {

int64_t query_width(const ModelSpec& spec) { return spec.heads * spec.head_size; }
int64_t kv_width(const ModelSpec& spec) { return spec.kv_heads * spec.head_size; }

}  // namespace

int64_t head_chunk_rows(const ModelSpec& spec) {
  return std::clamp<int64_t>((int64_t{1} << 26U) / spec.vocabulary, 1, 8192);
}

int64_t head_bytes(const ModelSpec& spec) {
  constexpr int64_t kCopies = 4;
  return kCopies * head_chunk_rows(spec) * spec.vocabulary * int64_t{sizeof(float)};
}

int64_t kv_bytes_per_token(const ModelSpec& spec, int64_t element_size) {
  return spec.layers * 2 * kv_width(spec) * element_size;
}

int64_t activation_bytes_per_token(const ModelSpec& spec, int64_t element_size, Activations activations) {
  const int64_t norms = spec.hidden * 2 * 3;  // input, normalised, output
  const int64_t head_norms = spec.query_key_norm ? 2 * (query_width(spec) + kv_width(spec)) : 0;
  const int64_t attention = 2 * (query_width(spec) + kv_width(spec));
  const int64_t block = norms + head_norms + attention + (3 * spec.feed_forward);
  int64_t values = 2 * block;  // the block at work, with its temporaries
  if (activations == Activations::kRecomputed) values += spec.layers * spec.hidden;
  if (activations == Activations::kKept) values += spec.layers * block;
  return values * element_size;
}

double product_flops(const ModelSpec& spec, const ForwardWork& work) {
  const int64_t block = spec.hidden * ((2 * (query_width(spec) + kv_width(spec))) + (3 * spec.feed_forward));
  return 2 * static_cast<double>((work.tokens * spec.layers * block) +
                                 (work.scored_tokens * spec.vocabulary * spec.hidden));
}

double attention_flops(const ModelSpec& spec, const ForwardWork& work) {
  return 4 * static_cast<double>(work.attended_pairs * spec.layers * query_width(spec));
}

}  // namespace onefold
