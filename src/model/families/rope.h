#pragma once

#include "model/spec.h"

namespace onefold {

// The RoPE settings of a decoder's config, in their older or their newer spelling.
class Rope {
 public:
  // `stated_context` is the config's max_position_embeddings.
  Rope(const Json& config, int64_t stated_context);

  // In tokens, with any scaling.
  int64_t context() const;
  // A family that has a `default_share` may turn only a part of each head.
  RotarySpec rotary(int64_t head_size, std::optional<double> default_share) const;

 private:
  int64_t original_context() const;
  double factor() const;
  float yarn_frequency(float wavelength, int64_t pair, int64_t turning, double theta) const;
  double yarn_factor() const;

  const Json& config_;
  const Json& settings_;
  std::string type_;
  int64_t stated_context_;
};

// By which YaRN multiplies the scores of latent attention.
double score_factor_of_latents(const Json& config);

// What --rope-scaling asks of a decoder's config, as RoPE settings with a factor and an original length.
// `request` is a type, or such settings in JSON. The model has `context`, and is `wanted` to have so much.
// Null where a type is asked of a model whose own scaling reaches that far.
Json resolve_rope_scaling(const std::string& request, const Json& config, int64_t context,
                          std::optional<int64_t> wanted);
void apply_rope_scaling(const Json& scaling, std::optional<int64_t> context, Json& config);

}  // namespace onefold
