#include "rollout/prefill_state.h"

#include "device/backend.h"
#include "ops/attention.h"
#include "ops/causal_conv.h"
#include "ops/delta_rule.h"
#include "ops/step.h"

namespace onefold {

PrefillState::PrefillState(const KvCache& cache, const Batch& batch,
                           const std::vector<const BlockTable*>& tables, const std::vector<int64_t>& slots)
    : cache_(cache), layout_(cache.paged(batch.attention_layout(), tables)) {
  std::vector<int32_t> new_slots;
  for (int64_t i = 0; i < std::ssize(tables); ++i) {
    for (int64_t position = batch.first_positions[i]; position < layout_.keys.length(i); ++position)
      new_slots.push_back(static_cast<int32_t>(cache.key_slot(*tables[i], position)));
  }
  new_slots_ = to_tensor(new_slots, backend().device());
  if (!cache.has_slots()) return;
  state_slots_ = to_tensor(slots, backend().device());
  conv_layout_ = {batch.offsets, cache.conv_width()};
  chunk_layout_ = ChunkLayout(batch.offsets);
}

Tensor PrefillState::attend(int64_t layer, const AttentionInputs& inputs) {
  const KvPages pages = cache_.pages(layer);
  return ops::gathered_attention(ops::store_keys(inputs, pages, new_slots_), pages, layout_);
}

Tensor PrefillState::convolve(int64_t layer, const Tensor& input, const Tensor& weight) {
  const Tensor windows = cache_.windows(layer).index_select(0, state_slots_);
  Tensor output = ops::causal_conv(input, weight, conv_layout_, windows);
  cache_.windows(layer).index_copy_(0, state_slots_, windows);
  return output;
}

Tensor PrefillState::recur(int64_t layer, const DeltaProjections& inputs) {
  const Tensor states = cache_.states(layer).index_select(0, state_slots_).mT().contiguous();
  // A state from the prefix cache may have been through decode steps.
  if (backend().kernels().scaled_delta_step) {
    const Tensor scales = cache_.scales(layer).index_select(0, state_slots_);
    states.mul_(scales.unsqueeze(2));
    cache_.scales(layer).index_copy_(0, state_slots_, scales.fill_(1));
  }
  Tensor output = ops::delta_rule(ops::activated(inputs), chunk_layout_, states);
  cache_.states(layer).index_copy_(0, state_slots_, states.mT());
  return output;
}

}  // namespace onefold
