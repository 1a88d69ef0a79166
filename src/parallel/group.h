#pragma once

#include <memory>

#include "parallel/communicator.h"

namespace onefold {

// Ranks that make the same calls in the same order. A group of one does nothing, so one device is no special
// case. None of this is differentiable; see ops/collectives.h.
class Group {
 public:
  // Rows on their way here.
  struct Transit {
    Tensor arrived() const {
      wait();
      return rows;
    }

    Tensor rows;
    Pending wait = [] {};
  };

  Group() = default;
  Group(int64_t rank, int64_t size, std::shared_ptr<Communicator> communicator)
      : rank_(rank), size_(size), communicator_(std::move(communicator)) {}

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }
  bool is_first() const { return rank_ == 0; }
  bool is_last() const { return rank_ + 1 == size_; }

  // In place, on contiguous values, which they return.
  Tensor sum(const Tensor& values) const;
  Tensor max(const Tensor& values) const;
  Tensor broadcast_from_first(const Tensor& values) const;

  // [rows, ...] -> [size x rows, ...]
  Tensor all_gather(const Tensor& rows) const;
  // Sums `rows` [size x n, ...] over the ranks, and leaves this rank's n of them in `output`.
  Pending start_reduce_scatter(const Tensor& output, const Tensor& rows) const;
  // Sends sent[i] consecutive rows to rank i, and returns the received[i] from each, in order.
  Tensor all_to_all(const Tensor& rows, const Shape& sent, const Shape& received) const {
    return start_all_to_all(rows, sent, received).arrived();
  }
  Transit start_all_to_all(const Tensor& rows, const Shape& sent, const Shape& received) const;

  void send(const Tensor& values, int64_t peer) const;
  void receive(const Tensor& values, int64_t peer) const;

 private:
  int64_t rank_ = 0;
  int64_t size_ = 1;
  std::shared_ptr<Communicator> communicator_;
};

}  // namespace onefold
