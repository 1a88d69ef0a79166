#include "rollout/runner.h"

#include <bit>

#include "base/progress.h"
#include "model/footprint.h"
#include "ops/product.h"
#include "rollout/decode_state.h"
#include "rollout/prefill_state.h"

namespace onefold {
namespace {

// A sequence that is computed again keeps the routes under which its tokens were sampled.
void record_routes(std::span<const StepPlan::Chunk> chunks, std::span<const ExpertId> choices,
                   int64_t per_token) {
  for (const auto& [sequence, tokens] : chunks) {
    std::vector<ExpertId>& routes = sequence->trajectory.routes;
    const auto own = choices.first(tokens * per_token);
    const auto fresh = own.subspan(std::min(own.size(), routes.size() - (sequence->computed * per_token)));
    routes.insert(routes.end(), fresh.begin(), fresh.end());
    choices = choices.subspan(own.size());
  }
}

DrawRules rules_of(const DrawRules& all, int64_t first, int64_t count) {
  const auto part = [&](const Tensor& field) { return field.narrow(0, first, count); };
  return {part(all.keys), part(all.inverse_temperature), part(all.top_p), part(all.top_k), part(all.greedy),
          all.needs};
}

}  // namespace

Runner::Runner(const Decoder& model, const SchedulerLimits& limits, bool records_routes)
    : model_(model),
      records_routes_(records_routes),
      most_rows_(round_up(limits.slots(), model.mesh().layout().tensor)),
      cache_(model.spec(), model.mesh().layout().tensor, limits),
      decodes_in_place_(backend().kernels().paged_decode &&
                        limits.block_tokens == backend().profile().kv_block_tokens),
      engine_rows_(model.mesh()[Axis::kEngine], model.mesh().layout().tensor, backend().options()),
      inputs_(cache_, most_rows_, limits.most_tokens()),
      outputs_(most_rows_, records_routes ? model.spec().choices_per_token() : 0),
      graph_pool_(decodes_in_place_ && backend().kernels().graphs ? backend().kernels().graphs.run()
                                                                  : nullptr) {}

int64_t Runner::padded_rows(int64_t rows, int64_t most_rows, int64_t tensor_ranks) {
  constexpr int64_t kLargestStride = 32;
  const int64_t size = rows > kLargestStride ? round_up(rows, kLargestStride)
                                             : static_cast<int64_t>(std::bit_ceil<uint64_t>(rows));
  return round_up(std::min(size, most_rows), tensor_ranks);
}

Tensor Runner::prefill(std::span<const StepPlan::Chunk> chunks) {
  if (chunks.empty()) {
    const TokenIds filler{0};
    IdleState state;
    return model_.forward(Batch({{filler}}), state);
  }
  std::vector<Segment> segments;
  std::vector<const BlockTables*> tables;
  std::vector<int64_t> slots;
  for (const auto& [sequence, tokens] : chunks) {
    segments.push_back({std::span(sequence->trajectory.tokens).subspan(sequence->computed, tokens),
                        sequence->computed, sequence->trajectory.images});
    tables.push_back(&sequence->blocks);
    slots.push_back(sequence->slot);
    if (sequence->computed == 0 && cache_.has_slots()) cache_.clear_slot(sequence->slot);
  }
  const Batch batch(segments);
  PrefillState state(cache_, batch, tables, slots);
  Tensor hidden = model_.forward(batch, state, {.image_features = &image_features_});
  if (records_routes_)
    record_routes(chunks, state.routing.choices(model_.split_of(batch)), model_.spec().choices_per_token());
  return hidden;
}

// Each rank of the tensor group draws some of the rows, and all get the result, so they cannot disagree.
void Runner::draw_rows(const Tensor& hidden, const DrawRules& rules) const {
  const ops::VocabularySplit& vocabulary = model_.vocabulary();
  const int64_t chunk_rows = head_chunk_rows(model_.spec());
  for (int64_t begin = 0; begin < hidden.size(0); begin += chunk_rows) {
    const ops::TokenSplit rows{vocabulary.group, std::min(chunk_rows, hidden.size(0) - begin)};
    const Tensor logits =
        vocabulary.whole_rows(ops::product(hidden.narrow(0, begin, rows.tokens), model_.head().value));
    const auto [first, count] = rows.own();
    const Tensor own = count > 0 ? ops::draw(logits, rules_of(rules, begin + first, count))
                                 : hidden.new_empty({0, ops::kDrawnColumns}, at::kFloat);
    outputs_.drawn().narrow(0, begin, rows.tokens).copy_(ops::gather_tokens(own, rows));
  }
}

StepResults Runner::draw(std::span<Sequence* const> sequences, const Tensor& hidden, const DrawNeeds& needs) {
  const int64_t rows = std::ssize(sequences);
  inputs_.upload(sequences, rows);
  draw_rows(hidden, inputs_.tensors(rows, needs).rules);
  return outputs_.download(rows, /*with_routes=*/false);
}

void Runner::run_decode(const StepShape& shape, const std::vector<PagedLayout>& gathered) const {
  const StepTensors rows = inputs_.tensors(shape.rows, shape.needs);
  const Tensor drawn_before = outputs_.drawn().index_select(0, rows.sources).select(1, ops::kDrawnToken);
  const Tensor tokens = rows.tokens.where(rows.tokens >= 0, drawn_before.to(at::kInt));
  DecodeState state(cache_, rows, gathered);
  draw_rows(model_.decode(tokens, rows.positions, state, engine_rows_), rows.rules);
  if (records_routes_)
    outputs_.routes().narrow(0, 0, shape.rows).copy_(state.routing.own_choices().flatten(1));
}

std::vector<PagedLayout> Runner::gathered_layouts(std::span<Sequence* const> sequences, int64_t rows) const {
  std::vector<const BlockTables*> tables(rows, &cache_.for_padding().blocks);
  for (size_t row = 0; row < sequences.size(); ++row) tables[row] = &sequences[row]->blocks;
  std::vector<PagedLayout> layouts;
  for (Shape lengths : inputs_.host_lengths()) {
    std::ranges::replace(lengths, 0, 1);
    layouts.push_back(cache_.paged(
        layouts.size(), {{Shape(rows, 1), backend().device()}, {lengths, backend().device()}}, tables));
  }
  return layouts;
}

std::vector<Shape> Runner::lengths_for_replay() const {
  const std::vector<Shape>& by_pool = inputs_.host_lengths();
  if (by_pool.size() == 1) return by_pool;
  std::vector<Shape> by_layer;
  for (const LayerSpec& layer : model_.spec().layers) {
    if (layer.mixer == Mixer::kAttention) by_layer.push_back(by_pool[cache_.pool_of(layer)]);
  }
  return by_layer;
}

void Runner::capture(const StepShape& shape) {
  // A graph can reuse the memory of larger ones only, so the largest has to come first.
  if (!graphs_.empty() && shape.rows > graphs_.rbegin()->first.rows) {
    backend().synchronize();
    graphs_.clear();
    graph_pool_ = backend().kernels().graphs.run();
  }
  try {
    graphs_[shape] = graph_pool_->capture([this, shape] { run_decode(shape, {}); });
  } catch (const std::exception& error) {
    // It leaves the vendor's allocator in a state that no job can go on from.
    fail("a decode step of {} could not be captured: {}; pass --disable-kernels graphs",
         counted(shape.rows, "row"), gist_of(error.what()));
  }
}

StepResults Runner::decode(std::span<Sequence* const> sequences, StepShape shape) {
  if (graph_pool_) shape.rows = padded_rows(shape.rows, most_rows_, model_.mesh().layout().tensor);
  inputs_.upload(sequences, shape.rows);
  if (const auto graph = graphs_.find(shape); graph != graphs_.end()) {
    graph->second->replay(lengths_for_replay());
  } else {
    run_decode(shape,
               decodes_in_place_ ? std::vector<PagedLayout>() : gathered_layouts(sequences, shape.rows));
    if (graph_pool_) capture(shape);
  }
  mark_progress();
  return outputs_.download(shape.rows, records_routes_);
}

}  // namespace onefold
