#include "train/micro_batch.h"

#include "device/backend.h"
#include "ops/attention.h"
#include "ops/rows.h"

namespace onefold {
namespace {

// A shorter prefix saves less than it costs to gather the keys.
constexpr int64_t kShortestSharedPrefix = 8;

// The tokens whose output is needed: those before the last target.
std::span<const TokenId> inputs_of(const Sample& sample) {
  size_t last_target = sample.tokens.size() - 1;
  while (sample.is_target[last_target] == 0) --last_target;
  return sample.tokens.first(last_target);
}

// A token that predicts a target is never shared, so that every target has a row of its own.
int64_t shared_prefix(const Sample& previous, const Sample& sample) {
  const auto first_target = std::find(sample.is_target.begin() + 1, sample.is_target.end(), 1);
  const auto context = sample.tokens.first(first_target - sample.is_target.begin() - 1);
  const int64_t length = std::ranges::mismatch(context, inputs_of(previous)).in1 - context.begin();
  return length < kShortestSharedPrefix ? 0 : length;
}

std::vector<Segment> segments_of(Samples samples, bool share_prefixes) {
  std::vector<Segment> segments;
  for (size_t i = 0; i < samples.size(); ++i) {
    const int64_t shared = share_prefixes && i > 0 ? shared_prefix(samples[i - 1], samples[i]) : 0;
    segments.push_back({inputs_of(samples[i]).subspan(shared), shared});
  }
  return segments;
}

}  // namespace

std::vector<Samples> split_into_micro_batches(Samples samples, const MicroBatchLimit& limit) {
  std::vector<Samples> parts;
  while (!samples.empty()) {
    size_t size = 1;
    int64_t tokens = std::ssize(samples[0].tokens);
    int64_t packs = 1;
    for (; size < samples.size() && samples[size].has_gradient == samples[0].has_gradient; ++size) {
      tokens += std::ssize(samples[size].tokens);
      packs += samples[size].continues_pack ? 0 : 1;
      if (tokens > limit.tokens || packs > limit.samples.value_or(packs)) break;
    }
    parts.push_back(samples.first(size));
    samples = samples.subspan(size);
  }
  return parts;
}

MicroBatch::MicroBatch(Samples samples, const std::vector<RandomKey>& dropout_keys)
    : batch_(segments_of(samples, dropout_keys.empty())), layout_(batch_.attention_layout()) {
  if (!dropout_keys.empty()) batch_.key_dropout(dropout_keys);

  std::vector<int64_t> row_of_position;  // in the current sample
  std::vector<int64_t> key_rows;
  std::vector<int64_t> predictors;
  std::vector<int64_t> target_tokens;
  std::vector<float> target_cutoffs;
  for (int64_t i = 0; i < std::ssize(samples); ++i) {
    row_of_position.resize(batch_.first_positions[i]);
    for (int64_t row = batch_.offsets.begin(i); row < batch_.offsets.end(i); ++row) {
      row_of_position.push_back(row);
      const int64_t next_position = std::ssize(row_of_position);
      work_.attended_pairs += next_position;
      if (samples[i].is_target[next_position] == 0) continue;
      predictors.push_back(row);
      target_tokens.push_back(samples[i].tokens[next_position]);
    }
    key_rows.insert(key_rows.end(), row_of_position.begin(), row_of_position.end());
    target_cutoffs.insert(target_cutoffs.end(), samples[i].cutoffs.begin(), samples[i].cutoffs.end());
  }

  const at::Device device = backend().device();
  predicting_rows = to_tensor(predictors, device);
  targets = to_tensor(target_tokens, device);
  if (!target_cutoffs.empty()) cutoffs = to_tensor(target_cutoffs, device);
  if (std::ssize(key_rows) > batch_.size()) key_rows_ = to_tensor(key_rows, device);
  work_.tokens = batch_.size();
  work_.scored_tokens = std::ssize(predictors);
}

Tensor MicroBatch::attend(int64_t /*layer*/, const Tensor& query, const Tensor& key, const Tensor& value) {
  if (!key_rows_.defined()) return ops::attention(query, key, value, layout_);
  return ops::attention(query, ops::gather_rows(key, key_rows_), ops::gather_rows(value, key_rows_), layout_);
}

}  // namespace onefold
