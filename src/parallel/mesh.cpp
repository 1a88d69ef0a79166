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
  return all_.sum(has_a_term() ? values : values.zero_());
}

World Mesh::own_replica() const {
  Shape ranks;
  for (const int64_t of_stage : layout_.peers(Axis::kPipeline, rank())) {
    for (const int64_t of_context : layout_.peers(Axis::kContext, of_stage))
      std::ranges::copy(layout_.peers(Axis::kTensor, of_context), std::back_inserter(ranks));
  }
  return world_.among(ranks);
}

}  // namespace onefold
