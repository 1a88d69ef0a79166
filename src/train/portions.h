#pragma once

#include <deque>

#include "model/parameter.h"

namespace onefold {

// The ranks that hold the same shard of a parameter each own a portion of it: they get the sum of its
// gradient, update it, and give the result to the others. That one rule covers data parallelism, norms and
// LoRA factors in a tensor group, copied KV heads, copied experts and tied embeddings.
struct Portion {
  const Parameter* parameter;
  Region region;    // of the whole tensor; it may be empty
  Tensor gradient;  // summed, contiguous
  // Where it lies in the shard.
  int64_t dimension;
  Slice range;

  Tensor weight() const { return parameter->weight.value.narrow(dimension, range.start, range.length); }
};

constexpr int64_t kGradientBucketValues = int64_t{1} << 23U;
constexpr int64_t kBucketsInFlight = 2;

// This rank's portions. They travel in buckets, in the order in which the backward pass completes them.
class Portions {
 public:
  explicit Portions(const Parameters& parameters, int64_t bucket_values = kGradientBucketValues);

  // In the order of the parameters.
  const std::vector<Portion>& all() const { return portions_; }

  // Starts the sums of the layers from `layer` on, which then run beside the rest of the backward pass.
  void start_sums(int64_t layer);
  void finish_sums();
  // Waits for those that were started, and starts no more.
  void drop_sums();
  // Fills every rank's shards from the portions' weight()s.
  void share_weights() const;

 private:
  struct Bucket {
    Group holders;
    std::vector<size_t> portions;
    int64_t layer = 0;  // the earliest
    Tensor sums;        // a block for each portion, in turn
  };

  void lay_out(Bucket& bucket);
  void start_sum(const Bucket& bucket);
  // Calls `use` with each portion's columns of `blocks` [holders, ...], as [holders, the block's shape].
  void for_each_block(const Bucket& bucket, const Tensor& blocks,
                      const std::function<void(const Portion&, const Tensor&)>& use) const;

  std::vector<Portion> portions_;
  std::vector<Bucket> buckets_;
  size_t started_ = 0;
  std::deque<Pending> in_flight_;
};

}  // namespace onefold
