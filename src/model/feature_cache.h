#pragma once

#include <map>

#include "base/tensor.h"
#include "data/pixel_loader.h"

namespace onefold {

// What a tower has made of images, for as long as its weights stay the same.
class FeatureCache {
 public:
  bool has(const Image& image) const {
    return latest_.contains(image.key().bits()) || held_.contains(image.key().bits());
  }
  // On the device. Undefined if it has none.
  Tensor find(const Image& image) const;
  // A pass's, by their images' keys. They stay until the next pass, which often goes on with the same image.
  void keep(std::map<uint64_t, Tensor> features);

  // While it holds, all that is kept also stays in host memory, up to a limit. Each call forgets what it has.
  void hold(bool holds) {
    *this = FeatureCache();
    holds_ = holds;
  }

 private:
  std::map<uint64_t, Tensor> latest_;
  std::map<uint64_t, Tensor> held_;
  int64_t held_bytes_ = 0;
  bool holds_ = false;
};

// Where a model gets its images. Copies of a model share the features, which are those of a frozen tower.
struct ImageStores {
  std::shared_ptr<PixelLoader> pixels;
  std::shared_ptr<FeatureCache> features;
};

}  // namespace onefold
