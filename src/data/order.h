#pragma once

#include "base/random.h"

namespace onefold {

// An endless order over `size` items, shuffled anew each epoch. It is a pure function of the position, so
// resuming needs only a count.
class DataOrder {
 public:
  DataOrder(int64_t size, bool shuffle, int64_t seed)
      : size_(size), shuffle_(shuffle), key_(RandomKey(seed) / "order") {}

  int64_t at(int64_t position);

  // The items of SFT step `step`, from 1. No batch crosses into the next epoch, so an epoch's last may be
  // short.
  std::vector<int64_t> batch(int64_t step, int64_t batch_size);

 private:
  int64_t size_;
  bool shuffle_;
  RandomKey key_;
  int64_t epoch_ = -1;
  std::vector<int64_t> epoch_order_;
};

}  // namespace onefold
