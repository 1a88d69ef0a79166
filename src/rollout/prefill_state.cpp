#include "rollout/prefill_state.h"

#include <ATen/ops/cat.h>

#include "device/backend.h"
#include "ops/attention.h"
#include "ops/causal_conv.h"
#include "ops/delta_rule.h"
#include "ops/rows.h"
#include "ops/step.h"

namespace onefold {

PrefillState::PrefillState(const KvCache& cache, const Batch& batch,
                           const std::vector<const BlockTables*>& tables, const std::vector<int64_t>& slots)
    : cache_(cache) {
  int64_t longest = 0;
  for (int64_t i = 0; i < std::ssize(tables); ++i)
    longest = std::max(longest, batch.first_positions[i] + batch.offsets.length(i));
  for (size_t pool = 0; pool < cache.pagings().size(); ++pool) {
    places_.push_back(cache.pagings()[pool].held(longest) < longest ? round_the_ring(pool, batch, tables)
                                                                    : in_order(pool, batch, tables));
  }
  if (!cache.has_slots()) return;
  state_slots_ = to_tensor(slots, backend().device());
  conv_layout_ = {batch.offsets, cache.conv_width()};
  chunk_layout_ = ChunkLayout(batch.offsets);
}

PrefillState::Places PrefillState::in_order(size_t pool, const Batch& batch,
                                            const std::vector<const BlockTables*>& tables) const {
  const at::Device device = backend().device();
  Places places;
  std::vector<int32_t> new_slots;
  Shape queries;
  Shape keys;
  const auto close_part = [&](int64_t end) {
    const auto own_tables = std::span(tables).first(end).last(keys.size());
    places.layouts.push_back(cache_.paged(
        pool, {{std::exchange(queries, {}), device}, {std::exchange(keys, {}), device}}, own_tables));
  };
  for (int64_t i = 0; i < std::ssize(tables); ++i) {
    const int64_t end = batch.first_positions[i] + batch.offsets.length(i);
    if (cache_.has_latents() && !keys.empty() && std::reduce(keys.begin(), keys.end(), end) > kExpandedKeys)
      close_part(i);
    queries.push_back(batch.offsets.length(i));
    keys.push_back(end);
    for (int64_t position = batch.first_positions[i]; position < end; ++position)
      new_slots.push_back(
          static_cast<int32_t>(cache_.pagings()[pool].key_slot((*tables[i])[pool], position)));
  }
  close_part(std::ssize(tables));
  places.new_slots = to_tensor(new_slots, device);
  return places;
}

PrefillState::Places PrefillState::round_the_ring(size_t pool, const Batch& batch,
                                                  const std::vector<const BlockTables*>& tables) const {
  const Paging& ring = cache_.pagings()[pool];
  Shape old_slots;
  Shape new_slots;
  Shape stored_rows;
  Shape key_rows;
  Shape key_counts;
  int64_t all_old = 0;
  for (const int64_t first : batch.first_positions) all_old += ring.held(first);
  for (int64_t i = 0; i < std::ssize(tables); ++i) {
    const BlockTable& table = (*tables[i])[pool];
    const int64_t first = batch.first_positions[i];
    for (int64_t position = first - ring.held(first); position < first; ++position) {
      key_rows.push_back(std::ssize(old_slots));
      old_slots.push_back(ring.key_slot(table, position));
    }
    for (int64_t row = batch.offsets.begin(i); row < batch.offsets.end(i); ++row) {
      key_rows.push_back(all_old + row);
      if (batch.offsets.end(i) - row > ring.window) continue;
      stored_rows.push_back(row);
      new_slots.push_back(ring.key_slot(table, first + row - batch.offsets.begin(i)));
    }
    key_counts.push_back(ring.held(first) + batch.offsets.length(i));
  }
  const at::Device device = backend().device();
  return {{{{batch.offsets, {key_counts, device}, ring.window}, to_tensor(old_slots, device)}},
          to_tensor(new_slots, device),
          to_tensor(key_rows, device),
          to_tensor(stored_rows, device)};
}

Tensor PrefillState::attend(const LayerSpec& layer, const AttentionInputs& inputs) {
  const KvPages pages = cache_.pages(layer);
  const Places& places = places_[cache_.pool_of(layer)];
  const PagedLayout& layout = places.layouts.front();
  if (!places.key_rows.defined())
    return ops::gathered_attention(ops::store_keys(inputs, pages, places.new_slots), pages, layout);

  const auto read_then_store = [&](const Tensor& blocks, const Tensor& fresh) {
    const Tensor pool = blocks.flatten(0, 1);
    Tensor all = at::cat({pool.index_select(0, layout.key_slots), fresh}).index_select(0, places.key_rows);
    ops::put_rows(pool, places.new_slots, fresh.index_select(0, places.stored_rows));
    return all;
  };
  const auto [query, key, value] = ops::rotated_heads(inputs);
  return ops::attention(query, read_then_store(pages.keys, key), read_then_store(pages.values, value),
                        layout);
}

Tensor PrefillState::attend_to_latents(const LayerSpec& layer, const LatentInputs& inputs) {
  const KvPages pages = cache_.pages(layer);
  const Places& places = places_[cache_.pool_of(layer)];
  ops::store_latents(inputs.key, inputs.latent, pages, places.new_slots);
  Tensors outputs;
  for (int64_t row = 0; const PagedLayout& part : places.layouts) {
    const auto gathered = [&](const Tensor& blocks) {
      return blocks.flatten(0, 1).index_select(0, part.key_slots);
    };
    const Tensors expanded = inputs.expand(gathered(pages.keys), gathered(pages.values));
    outputs.push_back(ops::attention(inputs.query.narrow(0, row, part.queries.host.back()), expanded[0],
                                     expanded[1], part));
    row += part.queries.host.back();
  }
  return outputs.size() == 1 ? outputs.front() : at::cat(outputs);
}

Tensor PrefillState::convolve(int64_t layer, const RecurrentInputs& inputs) const {
  const Tensor windows = cache_.windows(layer).index_select(0, state_slots_);
  Tensor output = ops::causal_conv(inputs.channels, inputs.taps, conv_layout_, windows);
  cache_.windows(layer).index_copy_(0, state_slots_, windows);
  return output;
}

Tensor PrefillState::recur(const LayerSpec& layer, const RecurrentInputs& inputs) {
  const int64_t index = layer.mixer_index;
  const DeltaProjections convolved = inputs.after(convolve(index, inputs));
  const Tensor states = cache_.states(index).index_select(0, state_slots_).mT().contiguous();
  // A state from the prefix cache may have been through decode steps.
  if (backend().kernels().scaled_delta_step) {
    const Tensor scales = cache_.scales(index).index_select(0, state_slots_);
    states.mul_(scales.unsqueeze(2));
    cache_.scales(index).index_copy_(0, state_slots_, scales.fill_(1));
  }
  Tensor output = ops::delta_rule(ops::activated(convolved), chunk_layout_, states);
  cache_.states(index).index_copy_(0, state_slots_, states.mT());
  return output;
}

}  // namespace onefold
