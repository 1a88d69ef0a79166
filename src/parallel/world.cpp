#include "parallel/world.h"

#include "base/random.h"
#include "base/stop_signal.h"

namespace onefold {
namespace {

Tensor one_number(int64_t value) { return to_tensor(Shape{value}, at::kCPU); }

}  // namespace

void send_bytes(const Group& group, std::string bytes, int64_t peer) {
  group.send(one_number(std::ssize(bytes)), peer);
  group.send(bytes_as_tensor(bytes), peer);
}

std::string receive_bytes(const Group& group, int64_t peer) {
  const Tensor size = one_number(0);
  group.receive(size, peer);
  std::string bytes(size.item<int64_t>(), '\0');
  group.receive(bytes_as_tensor(bytes), peer);
  return bytes;
}

World::World(int64_t rank, int64_t size, Connect connect) : connect_(std::move(connect)) {
  host_ = {rank, size, size > 1 ? connection(identity_permutation(size), Traffic::kHost) : nullptr};
}

std::shared_ptr<Communicator> World::connection(const std::vector<int64_t>& ranks, Traffic traffic) const {
  std::shared_ptr<Communicator>& communicator = (*connections_)[{traffic, ranks}];
  if (!communicator) communicator = connect_(ranks, traffic);
  return communicator;
}

World World::subset(int64_t first, int64_t count) const {
  Shape ranks(count);
  std::iota(ranks.begin(), ranks.end(), first);
  return among(ranks);
}

World World::among(const Shape& ranks) const {
  return {std::ranges::find(ranks, rank()) - ranks.begin(), std::ssize(ranks),
          [whole = *this, ranks](Shape some, Traffic traffic) {
            for (int64_t& rank : some) rank = ranks[rank];
            return whole.connection(some, traffic);
          }};
}

World World::for_saving() const {
  return {rank(), size(), [whole = *this](const Shape& ranks, Traffic /*traffic*/) {
            return whole.connection(ranks, Traffic::kSaving);
          }};
}

Group World::group(const std::vector<int64_t>& ranks, Traffic traffic) const {
  if (ranks.size() == 1) return {};
  return {std::ranges::find(ranks, rank()) - ranks.begin(), std::ssize(ranks), connection(ranks, traffic)};
}

int64_t World::max(int64_t value) const { return host_.max(one_number(value)).item<int64_t>(); }

void World::stop_together_if_requested() const {
  if (const int64_t signal = max(requested_stop()); signal != 0) throw Interrupted(static_cast<int>(signal));
}

std::string World::broadcast(std::string bytes) const {
  bytes.resize(max(std::ssize(bytes)));
  host_.broadcast_from_first(bytes_as_tensor(bytes));
  return bytes;
}

std::vector<std::string> World::gather(std::string bytes) const {
  const auto sizes = to_vector<int64_t>(host_.all_gather(one_number(std::ssize(bytes))));
  Shape sent(size());
  sent.front() = std::ssize(bytes);
  const Tensor all = host_.all_to_all(bytes_as_tensor(bytes), sent, leads() ? sizes : Shape(size()));
  std::vector<std::string> messages;
  if (!leads()) return messages;
  for (const Tensor& part : all.split_with_sizes(sizes)) {
    messages.emplace_back(static_cast<const char*>(part.const_data_ptr()), part.numel());
  }
  return messages;
}

}  // namespace onefold
