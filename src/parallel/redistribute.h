#pragma once

#include <map>

#include "parallel/group.h"
#include "parallel/region.h"

namespace onefold {

// One tensor on its way from one division among the ranks to another.
struct Transfer {
  // By rank. Two held regions are either equal or disjoint.
  std::function<Region(int64_t)> held;
  std::function<Region(int64_t)> wanted;
  DType dtype;
};

constexpr int64_t kBucketBytes = int64_t{32} << 20U;
// Two buckets are under way at once, each with a buffer to send and one to receive.
constexpr int64_t kBucketBuffers = 4;

// A plan that fills every rank's wanted regions, each value once. A rank works out only what concerns itself,
// and copies directly what it holds already. It sends and receives about `bucket_bytes` at a time. Every rank
// makes each call.
class Redistribution {
 public:
  Redistribution(Group group, const std::vector<Transfer>& transfers, at::Device device,
                 int64_t bucket_bytes = kBucketBytes);

  // This rank's tensors, one of each per transfer; undefined where its region is empty.
  void run(const Tensors& sources, const Tensors& destinations) const;

 private:
  struct Box {
    size_t transfer;
    Overlap overlap;
  };

  // All that passes one way between this rank and another, as one run of values.
  struct Stream {
    void add(const Box& box);

    std::vector<Box> boxes;
    Shape starts{0};
  };

  // Of one dtype. Each bucket takes an equal part of every stream, so the ranks need only agree on their
  // number.
  struct Exchange {
    std::map<int64_t, Stream> outgoing;  // by peer
    std::map<int64_t, Stream> incoming;
    int64_t buckets = 0;
  };

  class Bucket;

  void add(size_t index, const Transfer& transfer);

  Group group_;
  at::Device device_;
  std::vector<Box> kept_;
  std::map<DType, Exchange> exchanges_;
};

}  // namespace onefold
