#include "parallel/redistribute.h"

#include <c10/util/accumulate.h>

#include "parallel/layout.h"

namespace onefold {
namespace {

struct Shard {
  Region region;
  Shape holders;
};

std::vector<Shard> shards_of(const Transfer& transfer, int64_t ranks) {
  std::vector<Shard> shards;
  std::map<Region, size_t> numbers;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const auto [entry, is_new] = numbers.try_emplace(transfer.held(rank), shards.size());
    if (is_new) shards.push_back({entry->first});
    shards[entry->second].holders.push_back(rank);
  }
  return shards;
}

// Replicas share the sending.
int64_t sender_of(const Shard& shard, int64_t to) {
  return std::ranges::binary_search(shard.holders, to) ? to : shard.holders[to % shard.holders.size()];
}

// Adds views of the values from `begin` to `end` of a box, counted row by row.
void add_views(const Tensor& box, int64_t begin, int64_t end, Tensors& views) {
  const int64_t row = box.numel() / box.size(0);
  while (begin < end) {
    const int64_t first = begin / row;
    if (begin % row == 0 && end - begin >= row) {
      views.push_back(box.slice(0, first, end / row));
      begin = end / row * row;
    } else {
      add_views(box[first], begin % row, std::min(end - (first * row), row), views);
      begin = (first + 1) * row;
    }
  }
}

}  // namespace

void Redistribution::Stream::add(const Box& box) {
  boxes.push_back(box);
  starts.push_back(starts.back() + c10::multiply_integers(box.overlap.shape));
}

// What one bucket takes of some streams, peer after peer.
class Redistribution::Bucket {
 public:
  Bucket(const std::map<int64_t, Stream>& streams, Position bucket, int64_t ranks,
         const std::function<Tensor(const Box&)>& view_of)
      : sizes_(ranks) {
    for (const auto& [peer, stream] : streams) {
      const auto [begin, length] = block_of(stream.starts.back(), bucket.index, bucket.size);
      sizes_[peer] = length;
      const int64_t end = begin + length;
      for (auto start = std::ranges::upper_bound(stream.starts, begin) - 1; length > 0 && *start < end;
           ++start)
        add_views(view_of(stream.boxes[start - stream.starts.begin()]), std::max(begin, *start) - *start,
                  std::min(end, start[1]) - *start, views_);
    }
  }

  const Shape& sizes() const { return sizes_; }

  Tensor packed(const at::TensorOptions& options) const {
    Tensor buffer = at::empty({c10::sum_integers(sizes_)}, options);
    for_each_place(buffer, [](const Tensor& view, const Tensor& place) { place.copy_(view); });
    return buffer;
  }

  void unpack(const Tensor& buffer) const {
    for_each_place(buffer, [](const Tensor& view, const Tensor& place) { view.copy_(place); });
  }

 private:
  void for_each_place(const Tensor& buffer, const auto& use) const {
    int64_t offset = 0;
    for (const Tensor& view : views_) {
      use(view, buffer.narrow(0, offset, view.numel()).view(view.sizes()));
      offset += view.numel();
    }
  }

  Shape sizes_;
  Tensors views_;
};

Redistribution::Redistribution(Group group, const std::vector<Transfer>& transfers, at::Device device,
                               int64_t bucket_bytes)
    : group_(std::move(group)), device_(device) {
  for (size_t index = 0; index < transfers.size(); ++index) add(index, transfers[index]);
  for (auto& [dtype, exchange] : exchanges_) {
    int64_t most = 0;
    for (const auto* streams : {&exchange.outgoing, &exchange.incoming}) {
      int64_t values = 0;
      for (const auto& entry : *streams) values += entry.second.starts.back();
      most = std::max(most, values);
    }
    const auto own =
        static_cast<int32_t>(ceil_div(most * static_cast<int64_t>(c10::elementSize(dtype)), bucket_bytes));
    exchange.buckets =
        group_.size() == 1 ? 0 : group_.max(to_tensor(std::vector{own}, device)).item<int32_t>();
  }
}

void Redistribution::add(size_t index, const Transfer& transfer) {
  Exchange& exchange = exchanges_[transfer.dtype];
  const int64_t self = group_.rank();
  const Region wanted = transfer.wanted(self);
  int64_t missing = wanted.size();
  for (const Shard& shard : shards_of(transfer, group_.size())) {
    for (const Overlap& overlap : overlaps(shard.region, wanted)) {
      const int64_t from = sender_of(shard, self);
      from == self ? kept_.push_back({index, overlap}) : exchange.incoming[from].add({index, overlap});
      missing -= c10::multiply_integers(overlap.shape);
    }
    if (shard.region.size() == 0 || !std::ranges::binary_search(shard.holders, self)) continue;
    for (int64_t to = 0; to < group_.size(); ++to) {
      if (to == self || sender_of(shard, to) != self) continue;
      for (const Overlap& overlap : overlaps(shard.region, transfer.wanted(to)))
        exchange.outgoing[to].add({index, overlap});
    }
  }
  if (missing != 0)
    fail("the ranks' shards do not tile the {} that rank {} needs", shape_text(wanted.shape()), self);
}

// A bucket is packed and sent while the one before it travels.
void Redistribution::run(const Tensors& sources, const Tensors& destinations) const {
  const auto source = [&](const Box& box) {
    return box_of(sources[box.transfer], box.overlap.in_first, box.overlap.shape);
  };
  const auto destination = [&](const Box& box) {
    return box_of(destinations[box.transfer], box.overlap.in_second, box.overlap.shape);
  };
  for (const Box& box : kept_) destination(box).copy_(source(box));

  Pending earlier = [] {};
  for (const auto& [dtype, exchange] : exchanges_) {
    for (int64_t index = 0; index < exchange.buckets; ++index) {
      const Bucket leaving(exchange.outgoing, {index, exchange.buckets}, group_.size(), source);
      const Bucket arriving(exchange.incoming, {index, exchange.buckets}, group_.size(), destination);
      const Group::Transit transit = group_.start_all_to_all(leaving.packed(at::device(device_).dtype(dtype)),
                                                             leaving.sizes(), arriving.sizes());
      std::exchange(earlier, [arriving, transit] { arriving.unpack(transit.arrived()); })();
    }
  }
  earlier();
}

}  // namespace onefold
