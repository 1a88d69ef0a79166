#pragma once

#include "model/batch.h"
#include "model/feature_cache.h"
#include "model/vision_tower.h"

namespace onefold {

// A batch's images, as this rank's terms of sums over its tensor group.
struct ImageTerms {
  bool empty() const { return !rows.defined(); }
  // `others` [tokens, hidden], with one of the tower's outputs in the images' rows.
  Tensor put_into(const Tensor& others, int64_t output) const {
    return others.index_copy(0, rows, values.select(1, output));
  }

  Tensor rows;    // [image tokens], of the batch
  Tensor values;  // [image tokens, outputs, hidden]; zeros for the images that other ranks encode
};

// Runs the tower on this rank's share of a batch's images, and on each only if it has to.
class ImageEmbedder {
 public:
  struct Use {
    bool use_adapters = true;
    bool recompute = false;
    FeatureCache* features = nullptr;  // for a tower whose weights change; then only without gradients
  };

  ImageEmbedder(const Blueprint& blueprint, const VisionSpec& spec, ImageStores stores);

  // Without gradients, the tower takes images of so many tokens at once, or one larger image.
  static constexpr int64_t kTokensAtOnce = 2048;

  const ImageStores& stores() const { return stores_; }
  // Has them decoded in the background.
  void expect(std::span<const Image> images) const;
  ImageTerms operator()(const Batch& batch, const Use& use) const;

 private:
  // By content, so that an image returns to the rank that has its features.
  bool is_own(const Image& image) const {
    return std::cmp_equal(image.digest % ranks_.size(), ranks_.rank());
  }
  std::map<uint64_t, Tensor> features_of(const Batch& batch, const Use& use) const;

  VisionTower tower_;
  Shape token_shape_;
  Group ranks_;
  ImageStores stores_;
  bool is_frozen_;  // in this job, whichever rank trains
};

}  // namespace onefold
