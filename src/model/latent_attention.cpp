#include "model/latent_attention.h"

#include <ATen/ops/cat.h>

#include "ops/rows.h"

namespace onefold {
namespace {

// transformers gives these norms its default, whatever the config says.
constexpr double kLatentNormEpsilon = 1e-6;

Projection to_each_head(const std::string& module, int64_t heads, int64_t width, int64_t inputs) {
  return {module, heads * width, inputs, ShardLayout::rows(width)};
}

}  // namespace

LatentAttention::LatentAttention(const Blueprint& blueprint, const std::string& module,
                                 const LayerSpec& layer, const LatentSpec& sizes)
    : layer_(layer),
      sizes_(sizes),
      query_(
          blueprint.linear({to_each_head(module + (sizes.query_rank > 0 ? ".q_b_proj" : ".q_proj"),
                                         layer.attention.heads, sizes.plain_size + sizes.rotary_size,
                                         sizes.query_rank > 0 ? sizes.query_rank : blueprint.spec.hidden)})),
      compression_{blueprint.linear({{module + ".kv_a_proj_with_mqa",
                                      sizes.size + sizes.rotary_size,
                                      blueprint.spec.hidden,
                                      {},
                                      layer.attention.qkv_bias}}),
                   {blueprint, module + ".kv_a_layernorm", sizes.size, kLatentNormEpsilon}},
      expansion_(blueprint.linear({to_each_head(module + ".kv_b_proj", layer.attention.heads,
                                                sizes.plain_size + sizes.value_size, sizes.size)})),
      output_(blueprint.linear(
          {{module + ".o_proj", blueprint.spec.hidden, layer.attention.heads * sizes.value_size,
            ShardLayout::columns(sizes.value_size), layer.attention.output_bias}})) {
  if (sizes.query_rank == 0) return;
  query_compression_ = Compression{
      blueprint.linear(
          {{module + ".q_a_proj", sizes.query_rank, blueprint.spec.hidden, {}, layer.attention.qkv_bias}}),
      {blueprint, module + ".q_a_layernorm", sizes.query_rank, kLatentNormEpsilon}};
}

Cost LatentAttention::cost(const ModelSpec& spec, int64_t heads, const LatentSpec& sizes,
                           const Sharding& sharding) {
  const int64_t key_size = sizes.plain_size + sizes.rotary_size;
  const int64_t padded = heads * std::max(key_size, sizes.value_size);
  const int64_t values = heads * sizes.value_size;
  const int64_t expansion = (heads * sizes.plain_size) + values;
  const int64_t compressed = sizes.query_rank + sizes.size + sizes.rotary_size;
  return {.weights = (spec.hidden * (compressed + values)) + (sizes.size * expansion) +
                     (heads * key_size * (sizes.query_rank > 0 ? sizes.query_rank : spec.hidden)),
          .flops_per_key = 2 * ((heads * key_size) + values),
          .exchanged_values = 4 * padded,
          .divided_bytes = ((4 * padded) + values) * sharding.element_size,
          .repeated_bytes = 2 * compressed * sharding.element_size,
          .cached_bytes = (sizes.size + sizes.rotary_size) * sharding.element_size,
          .expanded_bytes = (expansion + (2 * padded)) * sharding.element_size / sharding.tensor};
}

// Any order of a head's dimensions will do, if queries and keys have the same.
Tensor LatentAttention::turned(const Tensor& heads, const Pass& pass) const {
  return ops::rotary(sizes_.interleaved ? heads.unflatten(2, {-1, 2}).mT().flatten(2).contiguous() : heads,
                     pass.angles);
}

// Attention divides by the root of the size that it is given.
Tensor LatentAttention::scaled(const Tensor& query) const {
  return query * (sizes_.scale * std::sqrt(static_cast<double>(query.size(2))));
}

// The kernels take keys and values of one size.
Tensors LatentAttention::expand(const Tensor& key, const Tensor& latent, const AdapterUse& adapters) const {
  const Tensors parts = expansion_(latent.squeeze(1), adapters)
                            .unflatten(1, {-1, sizes_.plain_size + sizes_.value_size})
                            .split_with_sizes({sizes_.plain_size, sizes_.value_size}, 2);
  const int64_t size = layer_.attention.head_size;
  return {ops::padded_to(at::cat({key.expand({-1, parts[0].size(1), -1}), parts[0]}, 2), size, 2),
          ops::padded_to(parts[1], size, 2).contiguous()};
}

// q . (K c) = (K^T q) . c, and a sum of the V c is V times the sum of the c. So a step expands no latent c.
// An adapter stays apart, since bf16 would round most of it away in a merged weight.
Tensor LatentAttention::attend_absorbed(const Tensor& plain_query, LatentInputs inputs,
                                        const Pass& pass) const {
  const auto for_keys_and_values = [&](const Tensor& matrix) {
    return matrix.unflatten(0, {plain_query.size(1), -1})
        .split_with_sizes({sizes_.plain_size, sizes_.value_size}, 1);
  };
  const Tensors weights = for_keys_and_values(expansion_.weight());
  const std::vector<ops::LowRankUpdate> updates = expansion_.updates(pass.adapters);

  const Tensor by_head = plain_query.transpose(0, 1);
  const Tensor absorbed = by_head.bmm(weights[0]);
  for (const ops::LowRankUpdate& update : updates)
    absorbed.add_(by_head.bmm(for_keys_and_values(update.b.value)[0]).matmul(update.a.value), update.scale);
  inputs.query = scaled(at::cat({inputs.query, absorbed.transpose(0, 1)}, 2));

  const Tensor latents = pass.state->attend_to_latents(layer_, inputs).transpose(0, 1);
  const Tensor values = latents.bmm(weights[1].mT());
  for (const ops::LowRankUpdate& update : updates)
    values.add_(latents.matmul(update.a.value.t()).bmm(for_keys_and_values(update.b.value)[1].mT()),
                update.scale);
  return values.transpose(0, 1);
}

Tensor LatentAttention::operator()(const Tensor& input, const Pass& pass) const {
  const Tensor tokens = pass.gathered(input);
  const Tensor of_query =
      query_compression_ ? query_compression_->norm(query_compression_->down(tokens, pass.adapters)) : tokens;
  const Tensors query = query_(of_query, pass.adapters)
                            .unflatten(1, {-1, sizes_.plain_size + sizes_.rotary_size})
                            .split_with_sizes({sizes_.plain_size, sizes_.rotary_size}, 2);
  const Tensors compressed = compression_.down(tokens, pass.adapters)
                                 .unsqueeze(1)
                                 .split_with_sizes({sizes_.size, sizes_.rotary_size}, 2);
  LatentInputs inputs{
      turned(query[1], pass), turned(compressed[1], pass), compression_.norm(compressed[0]),
      [&](const Tensor& key, const Tensor& latent) { return expand(key, latent, pass.adapters); }};
  Tensor attended;
  if (pass.step != nullptr) {
    attended = attend_absorbed(query[0], inputs, pass);
  } else {
    inputs.query =
        scaled(ops::padded_to(at::cat({inputs.query, query[0]}, 2), layer_.attention.head_size, 2));
    attended = pass.state->attend_to_latents(layer_, inputs).narrow(2, 0, sizes_.value_size);
  }
  return pass.summed(output_(attended.flatten(1), pass.adapters));
}

}  // namespace onefold
