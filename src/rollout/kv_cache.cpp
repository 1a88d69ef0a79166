#include "rollout/kv_cache.h"

#include "device/backend.h"
#include "model/cost.h"

namespace onefold {

KvCache::KvCache(const ModelSpec& spec, int64_t tensor_ranks, const SchedulerLimits& limits)
    : pools_(limits.pagings().size()),
      pagings_(limits.pagings()),
      padding_{.slot = static_cast<BlockId>(limits.state_slots())},
      probe_{.slot = padding_.slot + 1} {
  Shape layers_of_pool(pools_.size());
  for (const LayerSpec& layer : spec.layers) {
    if (layer.mixer == Mixer::kAttention) places_in_pool_.push_back(layers_of_pool[pool_of(layer)]++);
  }
  const at::TensorOptions options = backend().options();
  const AttentionSpec& attention = spec.attention();
  const int64_t spare = spare_blocks(limits.block_tokens);
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    const auto allocate = [&](int64_t heads, int64_t size) {
      Tensor storage = at::empty(
          {layers_of_pool[pool], pagings_[pool].blocks + spare, limits.block_tokens, heads, size}, options);
      // A vendor's kernel may read a whole block and weigh the unused slots by 0, which does not undo a NaN.
      return backend().profile().is_host() ? storage : storage.zero_();
    };
    const int64_t heads = Sharding{.tensor = tensor_ranks}.own_kv_heads(attention.kv_heads);
    pools_[pool] =
        attention.latent
            ? KvPages{allocate(1, attention.latent->rotary_size), allocate(1, attention.latent->size), true}
            : KvPages{allocate(heads, attention.head_size), allocate(heads, attention.head_size)};
    const auto first_spare = static_cast<BlockId>(pagings_[pool].blocks);
    padding_.blocks.push_back({first_spare});
    BlockTable& of_probe = probe_.blocks.emplace_back(pagings_[pool].blocks_for(kProbeTokens));
    std::iota(of_probe.begin(), of_probe.end(), first_spare + 1);
  }

  const int64_t layers = spec.layers_with(Mixer::kDeltaNet);
  if (layers == 0) return;
  const DeltaNetSpec& sizes = spec.delta_net;
  // Ascend's kernel wants a slot for each row of a padded step.
  const int64_t slots = std::max(limits.state_slots() + kSpareSlots, round_up(limits.slots(), tensor_ranks));
  windows_ = at::empty({layers, slots, sizes.conv_width - 1, sizes.channels() / tensor_ranks}, options);
  states_ = at::empty({layers, slots, sizes.value_heads / tensor_ranks, sizes.value_size, sizes.key_size},
                      options.dtype(at::kFloat));
  scales_ = states_.new_ones(states_.sizes().slice(0, 4));
  clear_slot(padding_.slot);
}

void KvCache::clear_slot(BlockId slot) const {
  for (const Tensor& pool : {windows_, states_}) pool.select(1, slot).zero_();
  scales_.select(1, slot).fill_(1);
}

void KvCache::copy_slot(BlockId from, BlockId to) const {
  for (const Tensor& pool : {windows_, states_, scales_}) pool.select(1, to).copy_(pool.select(1, from));
}

void KvCache::make_copies(const StepPlan& plan) const {
  for (const auto& [from, to, pool] : plan.copies) {
    for (const Tensor& storage : {pools_[pool].keys, pools_[pool].values})
      storage.select(1, to).copy_(storage.select(1, from));
  }
  for (const BlockCopy& copy : plan.slot_copies) copy_slot(copy.from, copy.to);
}

KvPages KvCache::pages(const LayerSpec& layer) const {
  const KvPages& pool = pools_[pool_of(layer)];
  const int64_t place = places_in_pool_[layer.mixer_index];
  return {pool.keys[place], pool.values[place], pool.are_latent};
}

PagedLayout KvCache::paged(size_t pool, AttentionLayout layout,
                           std::span<const BlockTables* const> tables) const {
  std::vector<int64_t> slots;
  slots.reserve(layout.keys.host.back());
  for (int64_t i = 0; i < std::ssize(tables); ++i) {
    for (int64_t position = 0; position < layout.keys.length(i); ++position)
      slots.push_back(pagings_[pool].key_slot((*tables[i])[pool], position));
  }
  return {std::move(layout), to_tensor(slots, backend().device())};
}

}  // namespace onefold
