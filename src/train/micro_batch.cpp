#include "train/micro_batch.h"

#include <ATen/ops/cat.h>

#include "device/backend.h"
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
  int64_t length = common_prefix_length(context, inputs_of(previous));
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

std::vector<Segment> segments_of(const ModelSpec& spec, Samples samples, bool has_dropout,
                                 int64_t least_tokens) {
  static constexpr TokenId kFiller = 0;
  const bool is_recurrent = spec.layers_with(Mixer::kDeltaNet) > 0;
  std::vector<Segment> segments;
  for (size_t i = 0; i < samples.size(); ++i) {
    int64_t shared =
        !has_dropout && i > 0 ? shared_prefix(samples[i - 1], samples[i], spec.choices_per_token()) : 0;
    if (is_recurrent && shared > 0 && !can_branch(samples[i - 1], segments.back(), samples[i], shared))
      shared = 0;
    segments.push_back({inputs_of(samples[i]).subspan(shared), shared, samples[i].images});
    least_tokens -= std::ssize(segments.back().tokens);
  }
  for (; least_tokens > 0; --least_tokens) segments.push_back({std::span(&kFiller, 1)});
  return segments;
}

}  // namespace

MicroBatch::MicroBatch(const ModelSpec& spec, const Share& share, std::optional<RandomKey> dropout_key,
                       const Group& context)
    : share(share),
      batch_(segments_of(spec, share.samples, dropout_key.has_value(), context.size())),
      tokens_{context, batch_.size()},
      targets_{context, count_targets(share.samples)},
      layout_(batch_.attention_layout()) {
  locate_targets();
  if (spec.layers_with(Mixer::kDeltaNet) > 0) lay_out_recurrence(spec.delta_net.conv_width);
  if (!share.samples.empty() && !share.samples.front().routes.empty()) replay_routes(spec);
  if (!share.samples.empty() && dropout_key) {
    std::vector<RandomKey> keys(batch_.offsets.sequences());
    for (int64_t i = 0; i < std::ssize(share.samples); ++i)
      keys[i] = *dropout_key / share.samples[i].identity.value_or(i);
    batch_.key_dropout(keys);
  }
  if (context.size() > 1) batch_.keep_rows(tokens_.own().start, tokens_.own().length);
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
  choices.resize(tokens_.rows * spec.choices_per_token());
  routing.replay(tokens_.own_rows(
      to_tensor(choices, backend().device()).view({tokens_.rows, -1, spec.experts.per_token})));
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
      const TokenId target = samples[i].tokens[next_position];
      target_tokens.push_back(is_mark(target) ? samples[i].images.front().placeholder : target);
    }
    key_rows.insert(key_rows.end(), row_of_position.begin(), row_of_position.end());
    target_cutoffs.insert(target_cutoffs.end(), samples[i].cutoffs.begin(), samples[i].cutoffs.end());
  }
  for (int64_t filler = batch_.offsets.begin(std::ssize(samples)); filler < tokens_.rows; ++filler)
    key_rows.push_back(filler);

  if (std::ssize(key_rows) > tokens_.rows) key_rows_ = to_tensor(key_rows, backend().device());
  work_.tokens = tokens_.rows;
  work_.scored_tokens = targets_.rows;
  divide_targets(std::move(predictors), target_tokens, target_cutoffs);
}

// Evenly, wherever they are predicted. So a long prompt leaves no head idle, and a teacher that reads another
// prompt has the student's targets.
void MicroBatch::divide_targets(Shape predictors, const Shape& tokens,
                                const std::vector<float>& cutoff_values) {
  const auto is_within = [](Slice part) {
    return [part](int64_t row) { return row >= part.start && row < part.end(); };
  };
  for (int64_t rank = 0; rank < tokens_.group.size(); ++rank)
    predicting_rows_by_rank_.push_back(std::ranges::count_if(predictors, is_within(tokens_.part(rank))));
  std::erase_if(predictors, std::not_fn(is_within(tokens_.own())));
  for (int64_t& row : predictors) row -= tokens_.own().start;

  const at::Device device = backend().device();
  predicting_rows_ = to_tensor(predictors, device);
  targets = targets_.own_rows(to_tensor(tokens, device));
  if (!cutoff_values.empty()) cutoffs = targets_.own_rows(to_tensor(cutoff_values, device));
}

Tensor MicroBatch::predictors(const Tensor& hidden) const {
  return ops::even_out(hidden.index_select(0, predicting_rows_), predicting_rows_by_rank_, targets_);
}

Tensor MicroBatch::attend_to_heads(ops::AttentionHeads heads, int64_t window) {
  auto& [query, key, value] = heads;
  const int64_t ranks = tokens_.group.size();
  if (ranks > 1) {
    // Where the ranks do not divide the KV heads, each is repeated until they do.
    const int64_t kv_heads = std::lcm(key.size(1), ranks);
    const auto repeated = [&](const Tensor& x) {
      return x.unsqueeze(2).expand({-1, -1, kv_heads / x.size(1), -1});
    };
    const Tensors own = ops::scatter_heads({query, repeated(key), repeated(value)}, tokens_)
                            .unflatten(1, {-1, query.size(2)})
                            .split_with_sizes({query.size(1) / ranks, kv_heads / ranks, kv_heads / ranks}, 1);
    heads = {own[0], own[1], own[2]};
  }
  if (key_rows_.defined())
    heads = {query, ops::gather_rows(key, key_rows_), ops::gather_rows(value, key_rows_)};
  layout_.window = window;
  const Tensor attended = ops::attention(query, key, value, layout_);
  return ranks > 1 ? ops::gather_heads(attended, tokens_) : attended;
}

Tensor MicroBatch::attend(const LayerSpec& layer, const AttentionInputs& inputs) {
  return attend_to_heads(ops::rotated_heads(inputs), layer.attention.window);
}

Tensor MicroBatch::attend_to_latents(const LayerSpec& layer, const LatentInputs& inputs) {
  const Tensors expanded = inputs.expand(inputs.key, inputs.latent);
  return attend_to_heads({inputs.query, expanded[0], expanded[1]}, layer.attention.window);
}

// With all tokens, and the parameters of those heads alone.
RecurrentInputs MicroBatch::for_own_heads(const RecurrentInputs& inputs) const {
  const int64_t ranks = tokens_.group.size();
  const auto own = [&](const Tensor& by_head) { return by_head.chunk(ranks)[tokens_.group.rank()]; };
  const DeltaProjections& gates = inputs.gates;
  Tensors parts = inputs.channels.split_with_sizes(inputs.sections(), 1);
  parts.insert(parts.end(), {gates.beta_logit, gates.time_step});
  const int64_t heads = gates.beta_logit.size(1) / ranks;
  const Tensors arrived =
      ops::scatter_heads(parts, tokens_).split_with_sizes({inputs.channels.size(1) / ranks, heads, heads}, 1);
  const Tensors taps = inputs.taps.split_with_sizes(inputs.sections());
  return {arrived[0],
          at::cat({own(taps[0]), own(taps[1]), own(taps[2])}),
          {.beta_logit = arrived[1],
           .time_step = arrived[2],
           .time_step_bias = own(gates.time_step_bias),
           .log_decay_rate = own(gates.log_decay_rate)},
          inputs.key_size,
          inputs.value_size};
}

Tensor MicroBatch::recur(const LayerSpec& /*layer*/, const RecurrentInputs& inputs) {
  const bool is_divided = tokens_.group.size() > 1;
  const RecurrentInputs own = is_divided ? for_own_heads(inputs) : inputs;
  const Tensor convolved = ops::causal_conv(own.channels, own.taps, conv_layout_);
  const Tensor mixed = ops::delta_rule(ops::activated(own.after(convolved)), delta_layout_);
  return is_divided ? ops::gather_heads(mixed, tokens_) : mixed;
}

}  // namespace onefold
