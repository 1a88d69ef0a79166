#include "model/feature_cache.h"

#include "device/backend.h"

namespace onefold {

Tensor FeatureCache::find(const Image& image) const {
  const uint64_t key = image.key().bits();
  if (latest_.contains(key)) return latest_.at(key);
  if (!held_.contains(key)) return {};
  return held_.at(key).to(backend().device(), backend().dtype(), /*non_blocking=*/true);
}

void FeatureCache::keep(std::map<uint64_t, Tensor> features) {
  constexpr int64_t kMostHeldBytes = int64_t{1} << 30U;
  latest_ = std::move(features);
  for (const auto& [key, values] : latest_) {
    const int64_t bytes = values.numel() * values.element_size();
    if (!holds_ || held_.contains(key) || held_bytes_ + bytes > kMostHeldBytes) continue;
    held_[key] = staging_for(values.device(), values.sizes(), values.scalar_type())
                     .copy_(values, /*non_blocking=*/true);
    held_bytes_ += bytes;
  }
}

}  // namespace onefold
