#include "rollout/engine.h"

#include "base/error.h"
#include "device/backend.h"
#include "model/footprint.h"
#include "ops/product.h"

namespace onefold {

RolloutEngine::RolloutEngine(const Decoder& model, SamplingConfig sampling, const SchedulerLimits& limits)
    : model_(model),
      sampling_(std::move(sampling)),
      scheduler_(limits),
      cache_(model.spec(), limits.blocks, limits.block_tokens) {}

void RolloutEngine::add(const GroupRequest& request) {
  const int64_t length = std::ssize(request.prompt);
  scheduler_.add({.trajectory = {.prompt_index = request.prompt_index,
                                 .group = request.group,
                                 .prompt_length = length,
                                 .tokens = request.prompt,
                                 .loss_mask = std::vector<uint8_t>(length, 0)},
                  .key = request.key,
                  .max_length = length + request.max_new_tokens,
                  .answers = request.answers});
}

std::vector<Trajectory> RolloutEngine::step(int64_t weight_version) {
  const c10::NoGradGuard no_graph;
  const StepPlan plan = scheduler_.plan();
  const Tensor hidden = forward(plan);

  std::vector<Sequence*> sequences;
  std::vector<int64_t> rows;
  int64_t row_end = 0;
  for (const StepPlan::Chunk& chunk : plan.chunks) {
    row_end += chunk.tokens;
    for (Sequence* sequence : scheduler_.advance(chunk)) {
      sequences.push_back(sequence);
      rows.push_back(row_end - 1);
    }
  }

  const Tensor last_hidden = hidden.index_select(0, to_tensor(rows, hidden.device()));
  const int64_t chunk_rows = head_chunk_rows(model_.spec());
  for (int64_t begin = 0; begin < std::ssize(rows); begin += chunk_rows) {
    const int64_t count = std::min(chunk_rows, std::ssize(rows) - begin);
    extend(std::span(sequences).subspan(begin, count), last_hidden.narrow(0, begin, count), weight_version);
  }
  return scheduler_.take_finished();
}

Tensor RolloutEngine::forward(const StepPlan& plan) {
  std::vector<Segment> segments;
  std::vector<const BlockTable*> tables;
  for (const auto& [sequence, tokens] : plan.chunks) {
    segments.push_back(
        {std::span(sequence->trajectory.tokens).subspan(sequence->computed, tokens), sequence->computed});
    tables.push_back(&sequence->blocks);
    computed_tokens_ += tokens;
  }
  cache_.copy_blocks(plan.copies);
  const Batch batch(segments);
  PagedState state(cache_, batch, tables);
  return model_.forward(batch, state);
}

void RolloutEngine::extend(std::span<Sequence* const> sequences, const Tensor& hidden,
                           int64_t weight_version) const {
  std::vector<int32_t> keys;
  for (const Sequence* sequence : sequences) {
    keys.push_back((sequence->key / sequence->trajectory.sample / sequence->length()).bits32());
  }
  const ops::SampledTokens sampled = ops::sample(ops::product(hidden, model_.head().value),
                                                 to_tensor(keys, hidden.device()), sampling_.rule);
  const auto tokens = to_vector<TokenId>(sampled.tokens);
  const auto logprobs = to_vector<float>(sampled.logprobs);
  const auto cutoffs = sampled.cutoffs.defined() ? to_vector<float>(sampled.cutoffs) : std::vector<float>();

  for (size_t i = 0; i < sequences.size(); ++i) {
    if (!std::isfinite(logprobs[i])) {
      fail("the model's logits are not finite; check its weights, or train with a lower --lr");
    }
    Trajectory& trajectory = sequences[i]->trajectory;
    trajectory.tokens.push_back(tokens[i]);
    trajectory.loss_mask.push_back(1);
    trajectory.logprobs.push_back(logprobs[i]);
    trajectory.versions.push_back(weight_version);
    if (!cutoffs.empty()) trajectory.cutoffs.push_back(cutoffs[i]);
    const bool stopped = sampling_.stop_tokens.contains(tokens[i]);
    trajectory.finish_reason = stopped ? FinishReason::kStop : FinishReason::kLength;
    sequences[i]->finished = stopped || sequences[i]->length() >= sequences[i]->max_length;
  }
}

}  // namespace onefold
