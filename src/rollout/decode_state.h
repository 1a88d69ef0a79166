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
  // With a layout, the keys are gathered for want of a kernel.
  DecodeState(const KvCache& cache, const StepTensors& rows, const std::optional<PagedLayout>& gathered)
      : cache_(cache), rows_(rows), gathered_(gathered) {}

  Tensor attend(int64_t layer, const AttentionInputs& inputs) override {
    const KvPages pages = cache_.pages(layer);
    const Tensor query = ops::store_keys(inputs, pages, rows_.key_slots);
    return gathered_ ? ops::gathered_attention(query, pages, *gathered_)
                     : backend().kernels().paged_decode.run(query, pages, rows_.paged);
  }
  Tensor convolve(int64_t layer, const Tensor& input, const Tensor& weight) override {
    return ops::conv_step(input, weight, cache_.windows(layer), rows_.state_slots);
  }
  Tensor recur(int64_t layer, const DeltaProjections& inputs) override {
    return ops::delta_step(inputs, cache_.states(layer), cache_.scales(layer), rows_.state_slots);
  }

 private:
  const KvCache& cache_;
  const StepTensors& rows_;
  const std::optional<PagedLayout>& gathered_;
};

}  // namespace onefold
