#include "train/micro_batch.h"

#include "device/backend.h"
#include "ops/attention.h"
#include "ops/causal_conv.h"
#include "ops/delta_rule.h"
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
int64_t shared_prefix(const Sample& previous, const Sample& sample, int64_t choices_per_token) {
  const auto context = sample.context();
  int64_t length = std::ranges::mismatch(context, inputs_of(previous)).in1 - context.begin();
  if (!sample.routes.empty()) {
    length =
        std::min(length, (std::ranges::mismatch(sample.routes, previous.routes).in1 - sample.routes.begin()) /
                             choices_per_token);
  }
  return length < kShortestSharedPrefix ? 0 : length;
}

// A recurrent state is kept at one point of a sequence only: where its prompt ends, or where a pair parts.
bool can_branch(const Sample& previous, const Segment& its_segment, const Sample& sample, int64_t shared) {
  if (its_segment.first_position > 0)
    return shared == its_segment.first_position && shared == std::ssize(sample.context());
  if (sample.completes_pair) return shared < std::ssize(its_segment.tokens);
  return shared == std::ssize(sample.context()) && shared == std::ssize(previous.context());
}

std::vector<Segment> segments_of(const ModelSpec& spec, Samples samples, bool has_dropout) {
  static constexpr TokenId kFiller = 0;
  if (samples.empty()) return {{std::span(&kFiller, 1)}};
  const bool is_recurrent = spec.layers_with(Mixer::kDeltaNet) > 0;
  std::vector<Segment> segments;
  for (size_t i = 0; i < samples.size(); ++i) {
    int64_t shared =
        !has_dropout && i > 0 ? shared_prefix(samples[i - 1], samples[i], spec.choices_per_token()) : 0;
    if (is_recurrent && shared > 0 && !can_branch(samples[i - 1], segments.back(), samples[i], shared))
      shared = 0;
    segments.push_back({inputs_of(samples[i]).subspan(shared), shared});
  }
  return segments;
}

}  // namespace

MicroBatch::MicroBatch(const ModelSpec& spec, const Share& share, std::optional<RandomKey> dropout_key)
    : share(share),
      batch_(segments_of(spec, share.samples, dropout_key.has_value())),
      layout_(batch_.attention_layout()) {
  locate_targets();
  if (spec.layers_with(Mixer::kDeltaNet) > 0) lay_out_recurrence(spec.delta_net.conv_width);
  if (share.samples.empty()) return;
  if (!share.samples.front().routes.empty()) replay_routes(spec);
  if (dropout_key) {
    std::vector<RandomKey> keys(share.samples.size());
    for (int64_t i = 0; i < std::ssize(keys); ++i)
      keys[i] = *dropout_key / share.samples[i].identity.value_or(i);
    batch_.key_dropout(keys);
  }
}

// A sample whose prompt the next ones share is cut in two, and its answer is one of the branches.
void MicroBatch::lay_out_recurrence(int64_t conv_width) {
  const Shape& starts = batch_.first_positions;
  Shape lengths;
  Shape parents;
  int64_t trunk = -1;
  for (int64_t i = 0; i < std::ssize(starts); ++i) {
    const int64_t prompt = starts[i] == 0 && i + 1 < std::ssize(starts) ? starts[i + 1] : 0;
    if (prompt > 0) {
      trunk = std::ssize(lengths);
      lengths.push_back(prompt);
      parents.push_back(-1);
    }
    lengths.push_back(batch_.offsets.length(i) - prompt);
    parents.push_back(prompt > 0 || starts[i] > 0 ? trunk : -1);
  }
  const Offsets offsets(lengths, backend().device());
  conv_layout_ = {offsets, conv_width, parents};
  delta_layout_ = ChunkLayout(offsets, parents);
}

void MicroBatch::replay_routes(const ModelSpec& spec) {
  std::vector<int64_t> choices;
  for (int64_t i = 0; i < std::ssize(share.samples); ++i) {
    const int64_t per_token = spec.choices_per_token();
    const auto own = share.samples[i].routes.subspan(batch_.first_positions[i] * per_token,
                                                     batch_.offsets.length(i) * per_token);
    choices.insert(choices.end(), own.begin(), own.end());
  }
  routing.replay(to_tensor(choices, backend().device()).view({batch_.size(), -1, spec.experts.per_token}));
}

void MicroBatch::locate_targets() {
  const Samples samples = share.samples;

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

Tensor MicroBatch::attend(int64_t /*layer*/, const AttentionInputs& inputs) {
  const auto [query, key, value] = ops::rotated_heads(inputs);
  if (!key_rows_.defined()) return ops::attention(query, key, value, layout_);
  return ops::attention(query, ops::gather_rows(key, key_rows_), ops::gather_rows(value, key_rows_), layout_);
}

Tensor MicroBatch::convolve(int64_t /*layer*/, const Tensor& input, const Tensor& weight) {
  return ops::causal_conv(input, weight, conv_layout_);
}

Tensor MicroBatch::recur(int64_t /*layer*/, const DeltaProjections& inputs) {
  return ops::delta_rule(ops::activated(inputs), delta_layout_);
}

}  // namespace onefold
