#include "data/order.h"

#include <algorithm>

#include "base/numbers.h"

namespace onefold {

int64_t DataOrder::at(int64_t position) {
  if (!shuffle_) return position % size_;
  if (position / size_ != epoch_) {
    epoch_ = position / size_;
    epoch_order_ = random_permutation(size_, key_ / epoch_);
  }
  return epoch_order_[position % size_];
}

std::vector<int64_t> DataOrder::batch(int64_t step, int64_t batch_size) {
  const int64_t steps_per_epoch = ceil_div(size_, batch_size);
  const int64_t epoch = (step - 1) / steps_per_epoch;
  const int64_t begin = (step - 1) % steps_per_epoch * batch_size;
  std::vector<int64_t> items;
  for (int64_t i = begin; i < std::min(begin + batch_size, size_); ++i)
    items.push_back(at((epoch * size_) + i));
  return items;
}

}  // namespace onefold
