#pragma once

#include "parallel/group.h"
#include "parallel/region.h"

namespace onefold {

// One tensor on its way from one division among the ranks to another.
struct Transfer {
  // By rank. Two held regions are either equal or disjoint.
  std::function<Region(int64_t)> held;
  std::function<Region(int64_t)> wanted;
  DType dtype;
  // This rank's; undefined where its region is empty.
  Tensor source;
  Tensor destination;
};

constexpr int64_t kBucketBytes = int64_t{32} << 20U;

// Fills every rank's destinations, each value once. No rank sends or receives more than `bucket_bytes` at a
// time, and what a rank holds itself is copied directly.
void redistribute(const Group& group, const std::vector<Transfer>& transfers, at::Device device,
                  int64_t bucket_bytes = kBucketBytes);

}  // namespace onefold
