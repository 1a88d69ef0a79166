#pragma once

#include <array>

#include "parallel/layout.h"
#include "parallel/world.h"

namespace onefold {

// This rank's groups under one layout. By default it is the only rank.
class Mesh {
 public:
  Mesh() = default;
  // Every rank of the world calls this.
  Mesh(const World& world, const Layout& layout);
  // Rank 0's place, for describing a model. It connects to nobody.
  static Mesh unconnected(const Layout& layout);

  const Group& operator[](Axis axis) const { return groups_.at(static_cast<size_t>(axis)); }
  // Every rank, for tensors on the device.
  const Group& all() const { return all_; }
  // The ranks of kEngine, for tensors on the host. They agree through it with no wait for the device.
  const Group& engine_on_host() const { return engine_on_host_; }
  const World& world() const { return world_; }
  const Layout& layout() const { return layout_; }
  int64_t rank() const { return world_.rank(); }

  // Sums what the heads found, in place and for every rank. Each context rank of each data-parallel replica
  // has a term.
  Tensor sum_over_replicas(const Tensor& values) const;
  bool speaks_for_replica() const { return has_a_term() && (*this)[Axis::kContext].is_first(); }

  // The leader calls make(replica) for each data-parallel replica, and only that one's ranks get the result.
  template <typename Make>
  auto to_replicas(const Make& make) const {
    return own_replica().from_leader([&] {
      if (!world_.leads()) return world_.receive<decltype(make(0))>(0);
      for (int64_t replica = 1; replica < layout_.data(); ++replica)
        world_.send(make(replica), replica * layout_.token_ranks());
      return make(0);
    });
  }

 private:
  bool has_a_term() const { return (*this)[Axis::kPipeline].is_last() && (*this)[Axis::kTensor].is_first(); }
  World own_replica() const;

  World world_;
  Layout layout_;
  Group all_;
  Group engine_on_host_;
  std::array<Group, 6> groups_;
};

}  // namespace onefold
