#include "parallel/mesh.h"

#include "base/random.h"

namespace onefold {

Mesh::Mesh(const World& world, const Layout& layout)
    : world_(world),
      layout_(layout),
      all_(world.group(identity_permutation(layout.ranks), Traffic::kActivations)),
      engine_on_host_(world.group(layout.peers(Axis::kEngine, world.rank()), Traffic::kHost)) {
  for (size_t axis = 0; axis < groups_.size(); ++axis) {
    groups_.at(axis) =
        world.group(layout.peers(static_cast<Axis>(axis), world.rank()), Traffic::kActivations);
  }
}

Mesh Mesh::unconnected(const Layout& layout) {
  return {World(0, layout.ranks, [](const auto& /*ranks*/, Traffic /*traffic*/) { return nullptr; }), layout};
}

Tensor Mesh::sum_over_replicas(const Tensor& values) const {
  const bool speaks_for_replica = (*this)[Axis::kPipeline].is_last() && (*this)[Axis::kTensor].is_first();
  return all_.sum(speaks_for_replica ? values : values.zero_());
}

}  // namespace onefold
