#include "rollout/kv_cache.h"

#include "device/backend.h"
#include "model/footprint.h"

namespace onefold {

KvCache::KvCache(const ModelSpec& spec, int64_t tensor_ranks, const SchedulerLimits& limits)
    : padding_{{static_cast<BlockId>(limits.blocks)}, static_cast<BlockId>(limits.state_slots())},
      probe_{BlockTable(spare_blocks(limits.block_tokens) - 1), padding_.slot + 1} {
  std::iota(probe_.blocks.begin(), probe_.blocks.end(), padding_.blocks.front() + 1);
  const at::TensorOptions options = backend().options();
  const Footprint own(spec, /*element_size=*/1, tensor_ranks);
  storage_ =
      at::empty({spec.layers_with(Mixer::kAttention), 2, limits.blocks + spare_blocks(limits.block_tokens),
                 limits.block_tokens, own.own_kv_heads(), spec.head_size},
                options);
  // A vendor's kernel may read a whole block and weigh the unused slots by 0, which does not undo a NaN.
  if (!backend().profile().is_host()) storage_.zero_();

  const int64_t layers = spec.layers_with(Mixer::kDeltaNet);
  if (layers == 0) return;
  const DeltaNetSpec& sizes = spec.delta_net;
  // Ascend's kernel wants a slot for each row of a padded step.
  const int64_t slots = std::max(limits.state_slots() + kSpareSlots, round_up(limits.slots(), tensor_ranks));
  windows_ = at::empty({layers, slots, sizes.conv_width - 1, own.own_conv_channels()}, options);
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
  for (const auto& [from, to] : plan.copies) storage_.select(2, to).copy_(storage_.select(2, from));
  for (const auto& [from, to] : plan.slot_copies) copy_slot(from, to);
}

PagedLayout KvCache::paged(AttentionLayout layout, const std::vector<const BlockTable*>& tables) const {
  std::vector<int64_t> slots;
  slots.reserve(layout.keys.host.back());
  for (int64_t i = 0; i < std::ssize(tables); ++i) {
    for (int64_t position = 0; position < layout.keys.length(i); ++position)
      slots.push_back(key_slot(*tables[i], position));
  }
  return {std::move(layout), to_tensor(slots, storage_.device())};
}

}  // namespace onefold
