#pragma once

#include "device/backend.h"
#include "model/sequence_state.h"
#include "ops/attention.h"
#include "ops/step.h"
#include "rollout/step_buffers.h"

namespace onefold {

// Adds one token to each row's sequence, where that lies in the cache.
class DecodeState final : public SequenceState {
 public:
  // With a layout for each pool, the keys are gathered for want of a kernel.
  DecodeState(const KvCache& cache, const StepTensors& rows, const std::vector<PagedLayout>& gathered)
      : cache_(cache), rows_(rows), gathered_(gathered) {}

  Tensor attend(const LayerSpec& layer, const AttentionInputs& inputs) override {
    const size_t pool = cache_.pool_of(layer);
    const KvPages pages = cache_.pages(layer);
    return attend_in(pool, ops::store_keys(inputs, pages, rows_.key_slots[pool]), pages);
  }
  Tensor attend_to_latents(const LayerSpec& layer, const LatentInputs& inputs) override {
    const size_t pool = cache_.pool_of(layer);
    const KvPages pages = cache_.pages(layer);
    ops::store_latents(inputs.key, inputs.latent, pages, rows_.key_slots[pool]);
    return attend_in(pool, inputs.query, pages);
  }
  Tensor recur(const LayerSpec& layer, const RecurrentInputs& inputs) override {
    const int64_t index = layer.mixer_index;
    const Tensor convolved =
        ops::conv_step(inputs.channels, inputs.taps, cache_.windows(index), rows_.state_slots);
    return ops::delta_step(inputs.after(convolved), cache_.states(index), cache_.scales(index),
                           rows_.state_slots);
  }

 private:
  Tensor attend_in(size_t pool, const Tensor& query, const KvPages& pages) const {
    return gathered_.empty() ? backend().kernels().paged_decode.run(query, pages, rows_.paged[pool])
                             : ops::gathered_attention(query, pages, gathered_[pool]);
  }

  const KvCache& cache_;
  const StepTensors& rows_;
  const std::vector<PagedLayout>& gathered_;
};

}  // namespace onefold
