#include "model/batch.h"

#include "device/backend.h"

namespace onefold {

Batch::Batch(const std::vector<Segment>& segments) {
  std::vector<int64_t> flat_tokens;
  std::vector<int64_t> flat_positions;
  std::vector<int64_t> lengths;
  for (const Segment& segment : segments) {
    flat_tokens.insert(flat_tokens.end(), segment.tokens.begin(), segment.tokens.end());
    for (int64_t i = 0; i < std::ssize(segment.tokens); ++i)
      flat_positions.push_back(segment.first_position + i);
    lengths.push_back(std::ssize(segment.tokens));
    first_positions.push_back(segment.first_position);
  }
  const at::Device device = backend().device();
  tokens = to_tensor(flat_tokens, device);
  positions = to_tensor(flat_positions, device);
  offsets = Offsets(lengths, device);
}

void Batch::key_dropout(const std::vector<RandomKey>& keys) {
  std::vector<int32_t> token_keys;
  for (int64_t segment = 0; segment < offsets.sequences(); ++segment) {
    for (int64_t i = 0; i < offsets.length(segment); ++i) {
      token_keys.push_back((keys[segment] / (first_positions[segment] + i)).bits32());
    }
  }
  dropout_keys = to_tensor(token_keys, tokens.device());
}

void Batch::keep_rows(int64_t first, int64_t count) {
  for (Tensor* rows : {&tokens, &positions, &dropout_keys}) {
    if (rows->defined()) *rows = rows->narrow(0, first, count);
  }
}

AttentionLayout Batch::attention_layout() const {
  std::vector<int64_t> key_lengths = first_positions;
  for (int64_t segment = 0; segment < offsets.sequences(); ++segment)
    key_lengths[segment] += offsets.length(segment);
  return {offsets, Offsets(key_lengths, tokens.device())};
}

}  // namespace onefold
