#pragma once

#include "model/norm.h"

namespace onefold {

// Multi-head latent attention. Divided among a tensor group by heads; every rank has the whole latent.
class LatentAttention final : public Branch {
 public:
  LatentAttention(const Blueprint& blueprint, const std::string& module, const LayerSpec& layer,
                  const LatentSpec& sizes);
  static Cost cost(const ModelSpec& spec, int64_t heads, const LatentSpec& sizes, const Sharding& sharding);
  Tensor operator()(const Tensor& input, const Pass& pass) const override;

 private:
  // A projection to few dimensions, and the norm of the first of those.
  struct Compression {
    Linear down;
    RmsNorm norm;
  };

  Tensor turned(const Tensor& heads, const Pass& pass) const;
  Tensor scaled(const Tensor& query) const;
  Tensors expand(const Tensor& key, const Tensor& latent, const AdapterUse& adapters) const;
  Tensor attend_absorbed(const Tensor& plain_query, LatentInputs inputs, const Pass& pass) const;

  LayerSpec layer_;
  LatentSpec sizes_;
  std::optional<Compression> query_compression_;
  Linear query_;
  Compression compression_;
  Linear expansion_;
  Linear output_;
};

}  // namespace onefold
