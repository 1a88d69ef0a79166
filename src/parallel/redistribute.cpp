#include "parallel/redistribute.h"

#include <set>

#include <c10/util/accumulate.h>

namespace onefold {
namespace {

// One exchange. Every rank works out the same sizes, and keeps the views that concern itself.
struct Bucket {
  explicit Bucket(int64_t ranks) : sent(ranks), received(ranks), outgoing(ranks), incoming(ranks) {}

  Shape sent;  // values, by rank
  Shape received;
  std::vector<Tensors> outgoing;  // by peer
  std::vector<Tensors> incoming;
};

struct Shard {
  Region region;
  std::vector<int64_t> holders;
};

std::vector<Shard> shards_of(const Transfer& transfer, int64_t ranks) {
  std::vector<Shard> shards;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const Region region = transfer.held(rank);
    auto shard = std::ranges::find(shards, region, &Shard::region);
    if (shard == shards.end()) shard = shards.insert(shard, {region});
    shard->holders.push_back(rank);
  }
  return shards;
}

Shape sizes_by_peer(const std::vector<Tensors>& views) {
  Shape sizes(views.size());
  for (size_t peer = 0; peer < views.size(); ++peer) {
    for (const Tensor& view : views[peer]) sizes[peer] += view.numel();
  }
  return sizes;
}

void for_each_place(const std::vector<Tensors>& views, const Tensor& buffer, const auto& use) {
  int64_t offset = 0;
  for (const Tensors& of_peer : views) {
    for (const Tensor& view : of_peer) {
      use(view, buffer.narrow(0, offset, view.numel()).view(view.sizes()));
      offset += view.numel();
    }
  }
}

class Exchange {
 public:
  Exchange(const Group& group, int64_t bucket_values) : group_(group), bucket_values_(bucket_values) {}

  void add(const Transfer& transfer) {
    first_open_ = buckets_.empty() ? 0 : buckets_.size() - 1;
    const std::vector<Shard> shards = shards_of(transfer, group_.size());
    for (int64_t to = 0; to < group_.size(); ++to) {
      const Region wanted = transfer.wanted(to);
      int64_t missing = wanted.size();
      for (const auto& [region, holders] : shards) {
        // Replicas share the sending.
        const int64_t from = std::ranges::count(holders, to) > 0 ? to : holders[to % holders.size()];
        for (const Overlap& box : overlaps(region, wanted)) {
          add_box(transfer, from, to, box);
          missing -= c10::multiply_integers(box.shape);
        }
      }
      if (missing != 0)
        fail("the ranks' shards do not tile the {} that rank {} needs", shape_text(wanted.shape()), to);
    }
  }

  void run(const at::TensorOptions& options) const {
    for (const Bucket& bucket : buckets_) {
      const Tensor packed = at::empty({bucket.sent[group_.rank()]}, options);
      for_each_place(bucket.outgoing, packed,
                     [](const Tensor& view, const Tensor& place) { place.copy_(view); });
      const Tensor arrived =
          group_.all_to_all(packed, sizes_by_peer(bucket.outgoing), sizes_by_peer(bucket.incoming));
      for_each_place(bucket.incoming, arrived,
                     [](const Tensor& view, const Tensor& place) { view.copy_(place); });
    }
  }

 private:
  void add_box(const Transfer& transfer, int64_t from, int64_t to, const Overlap& box) {
    const auto source = [&] { return box_of(transfer.source, box.in_first, box.shape); };
    const auto destination = [&] { return box_of(transfer.destination, box.in_second, box.shape); };
    const int64_t values = c10::multiply_integers(box.shape);
    if (from == to) {
      if (to == group_.rank()) destination().copy_(source());
    } else if (values > bucket_values_) {
      for (const Overlap& half : halves_of(box)) add_box(transfer, from, to, half);
    } else {
      Bucket& bucket = bucket_with_room(from, to, values);
      bucket.sent[from] += values;
      bucket.received[to] += values;
      if (from == group_.rank()) bucket.outgoing[to].push_back(source());
      if (to == group_.rank()) bucket.incoming[from].push_back(destination());
    }
  }

  static std::array<Overlap, 2> halves_of(const Overlap& box) {
    const size_t dimension = std::ranges::max_element(box.shape) - box.shape.begin();
    const int64_t cut = box.shape[dimension] / 2;
    std::array halves{box, box};
    halves[0].shape[dimension] = cut;
    halves[1].shape[dimension] -= cut;
    halves[1].in_first[dimension] += cut;
    halves[1].in_second[dimension] += cut;
    return halves;
  }

  Bucket& bucket_with_room(int64_t from, int64_t to, int64_t values) {
    for (size_t i = first_open_; i < buckets_.size(); ++i) {
      if (std::max(buckets_[i].sent[from], buckets_[i].received[to]) + values <= bucket_values_)
        return buckets_[i];
    }
    return buckets_.emplace_back(group_.size());
  }

  const Group& group_;
  int64_t bucket_values_;
  std::vector<Bucket> buckets_;
  size_t first_open_ = 0;
};

}  // namespace

void redistribute(const Group& group, const std::vector<Transfer>& transfers, at::Device device,
                  int64_t bucket_bytes) {
  std::set<DType> dtypes;
  for (const Transfer& transfer : transfers) dtypes.insert(transfer.dtype);
  for (const DType dtype : dtypes) {
    Exchange exchange(group, ceil_div(bucket_bytes, static_cast<int64_t>(c10::elementSize(dtype))));
    for (const Transfer& transfer : transfers) {
      if (transfer.dtype == dtype) exchange.add(transfer);
    }
    exchange.run(at::device(device).dtype(dtype));
  }
}

}  // namespace onefold
