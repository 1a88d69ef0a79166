#include "model/image_embedder.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "device/backend.h"

namespace onefold {

ImageEmbedder::ImageEmbedder(const Blueprint& blueprint, const VisionSpec& spec, ImageStores stores)
    : tower_(blueprint, spec),
      token_shape_{spec.outputs(), blueprint.spec.hidden},
      ranks_(blueprint.parameters.mesh()[Axis::kTensor]),
      stores_(std::move(stores)),
      is_frozen_(!spec.trains_blocks && !spec.trains_mergers &&
                 !(blueprint.lora && std::ranges::any_of(blueprint.lora->modules, is_of_vision))) {}

void ImageEmbedder::expect(std::span<const Image> images) const {
  for (const Image& image : images) {
    if (is_own(image) && !stores_.features->has(image)) stores_.pixels->expect(image);
  }
}

std::map<uint64_t, Tensor> ImageEmbedder::features_of(const Batch& batch, const Use& use) const {
  FeatureCache* const cache = is_frozen_ ? stores_.features.get() : use.features;
  const bool has_gradient = tower_.is_trained() && c10::GradMode::is_enabled();
  // On a CPU a run is the same bit for bit, so an image's rounding must not depend on which others are
  // cached.
  const int64_t most_tokens = cache != nullptr && backend().profile().is_host() ? 0 : kTokensAtOnce;
  std::map<uint64_t, Tensor> features;
  std::vector<Images> groups;
  int64_t tokens = 0;
  for (const Batch::ImageRows& rows : batch.images) {
    const Image& image = *rows.image;
    if (!is_own(image) || features.contains(image.key().bits())) continue;
    const Tensor& cached = features[image.key().bits()] = cache != nullptr ? cache->find(image) : Tensor();
    if (cached.defined()) continue;
    tokens += image.tokens();
    if (groups.empty() || (tokens > most_tokens && !has_gradient)) {
      groups.emplace_back();
      tokens = image.tokens();
    }
    groups.back().push_back(image);
  }
  for (const Images& group : groups) {
    Shape lengths;
    std::ranges::transform(group, std::back_inserter(lengths), &Image::tokens);
    const Tensors each =
        tower_(group, *stores_.pixels, use.use_adapters, use.recompute).split_with_sizes(lengths);
    for (size_t i = 0; i < group.size(); ++i) features[group[i].key().bits()] = each[i];
  }
  if (cache != nullptr) cache->keep(features);
  return features;
}

ImageTerms ImageEmbedder::operator()(const Batch& batch, const Use& use) const {
  if (batch.images.empty()) return {};
  const std::map<uint64_t, Tensor> features = features_of(batch, use);
  Shape rows;
  Tensors parts;
  for (const auto& [image, tokens, first_row] : batch.images) {
    for (int64_t row = first_row; row < first_row + tokens.length; ++row) rows.push_back(row);
    parts.push_back(is_own(*image)
                        ? features.at(image->key().bits()).narrow(0, tokens.start, tokens.length)
                        : at::zeros({tokens.length, token_shape_[0], token_shape_[1]}, backend().options()));
  }
  Tensor values = at::cat(parts);
  // A rank that has encoded nothing still takes part in the collectives of the backward pass.
  if (tower_.is_trained() && c10::GradMode::is_enabled() && !values.requires_grad()) values.requires_grad_();
  return {to_tensor(rows, values.device()), values};
}

}  // namespace onefold
