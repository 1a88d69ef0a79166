#pragma once

#include <map>

#include "base/wire.h"
#include "parallel/group.h"

namespace onefold {

// What a group carries. Gradients have groups of their own, so that they never queue behind activations.
// Those before kActivations are on the host.
enum class Traffic : uint8_t { kHost, kMessages, kSaving, kActivations, kGradients };

// With their length, through a group on the host.
void send_bytes(const Group& group, std::string bytes, int64_t peer);
std::string receive_bytes(const Group& group, int64_t peer);

// All the ranks of a job. Rank 0 leads: it alone reads the data, asks for rewards and writes the run's files.
class World {
 public:
  using Connect = std::function<std::shared_ptr<Communicator>(const std::vector<int64_t>& ranks, Traffic)>;

  World() = default;
  World(int64_t rank, int64_t size, Connect connect);

  int64_t rank() const { return host_.rank(); }
  int64_t size() const { return host_.size(); }
  bool leads() const { return host_.is_first(); }

  // Each waits for the other ranks concerned, the first time. This rank is one of them.
  Group group(const std::vector<int64_t>& ranks, Traffic traffic) const;
  // Consecutive ranks, numbered from 0 again, and with a leader of their own.
  World subset(int64_t first, int64_t count) const;
  // The same for any ranks, of which this is one.
  World among(const Shape& ranks) const;
  // The same ranks on connections of their own, for a thread that saves while the job goes on.
  World for_saving() const;

  // Between two ranks.
  template <typename T>
  void send(const T& value, int64_t peer) const {
    send_bytes(host_, to_wire(value), peer);
  }
  template <typename T>
  T receive(int64_t peer) const {
    return from_wire<T>(receive_bytes(host_, peer));
  }

  // Every rank calls each of the following.
  int64_t max(int64_t value) const;
  bool any(bool condition) const { return max(condition ? 1 : 0) != 0; }
  void barrier() const { max(0); }
  // Throws Interrupted on every rank if one was asked to stop.
  void stop_together_if_requested() const;

  // The leader calls `compute`, and every rank gets the result.
  template <typename Compute>
  auto from_leader(const Compute& compute) const {
    using Result = decltype(compute());
    if (!leads()) return from_wire<Result>(broadcast({}));
    Result result = compute();
    if (size() > 1) broadcast(to_wire(result));
    return result;
  }

  // Every rank's items, in the order of the ranks, on the leader; elsewhere none.
  template <typename T>
  std::vector<T> to_leader(std::vector<T> items) const {
    if (size() == 1) return items;
    std::vector<T> all;
    for (const std::string& bytes : gather(to_wire(items))) {
      std::ranges::move(from_wire<std::vector<T>>(bytes), std::back_inserter(all));
    }
    return all;
  }

 private:
  using Connections = std::map<std::pair<Traffic, std::vector<int64_t>>, std::shared_ptr<Communicator>>;

  std::shared_ptr<Communicator> connection(const std::vector<int64_t>& ranks, Traffic traffic) const;
  std::string broadcast(std::string bytes) const;
  std::vector<std::string> gather(std::string bytes) const;

  Connect connect_;
  Group host_;
  std::shared_ptr<Connections> connections_ = std::make_shared<Connections>();
};

}  // namespace onefold
