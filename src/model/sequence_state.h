#pragma once

#include "base/interface.h"
#include "device/step_inputs.h"
#include "model/routing.h"

namespace onefold {

// Of latent attention. The queries and keys are turned already.
struct LatentInputs {
  // [tokens, heads, size]. A decode step attends to the latents themselves, and has its queries made for
  // that.
  Tensor query;
  Tensor key;     // [tokens, 1, rotary size]
  Tensor latent;  // [tokens, 1, latent size]
  // Any tokens' keys and latents -> their keys and values for each head, of the queries' size.
  std::function<Tensors(const Tensor& key, const Tensor& latent)> expand;
};

// Of Gated DeltaNet, before its convolution.
struct RecurrentInputs {
  // The widths of the channels' queries, keys and values.
  Shape sections() const {
    const int64_t values = gates.beta_logit.size(1) * value_size;
    const int64_t keys = (channels.size(1) - values) / 2;
    return {keys, keys, values};
  }
  DeltaProjections after(const Tensor& convolved) const {
    const Tensors parts = convolved.split_with_sizes(sections(), 1);
    DeltaProjections all = gates;
    all.query = parts[0].unflatten(1, {-1, key_size});
    all.key = parts[1].unflatten(1, {-1, key_size});
    all.value = parts[2].unflatten(1, {-1, value_size});
    return all;
  }

  Tensor channels;         // [tokens, channels]
  Tensor taps;             // [channels, 1, width]
  DeltaProjections gates;  // without the queries, keys and values
  int64_t key_size = 0;
  int64_t value_size = 0;
};

// How a batch's tokens see the tokens before them: the only difference between training and sampling.
// Each layer that mixes tokens does so through a method here, which gives [tokens, heads, size].
class SequenceState : public Interface {
 public:
  virtual Tensor attend(const LayerSpec& layer, const AttentionInputs& inputs) = 0;
  virtual Tensor attend_to_latents(const LayerSpec& layer, const LatentInputs& inputs) = 0;
  virtual Tensor recur(const LayerSpec& layer, const RecurrentInputs& inputs) = 0;

  Routing routing;
};

}  // namespace onefold
