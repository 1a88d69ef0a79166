#pragma once

#include <functional>

#include "base/error.h"
#include "base/interface.h"
#include "base/tensor.h"

namespace onefold {

enum class Reduction : uint8_t { kSum, kMax };

// Waits for an operation that is under way.
using Pending = std::function<void()>;

// A collective failed. Nearly always that is because another rank has, and its error is the one to show.
struct PeerLost : Failure {
  using Failure::Failure;
};

// The collectives that Gloo, NCCL and HCCL all have, on contiguous tensors of one dimension. Peers are
// numbered within the group.
class Communicator : public Interface {
 public:
  virtual void all_reduce(const Tensor& values, Reduction reduction) = 0;
  virtual void broadcast(const Tensor& values, int64_t root) = 0;
  virtual void all_gather(const Tensor& output, const Tensor& input) = 0;
  virtual Pending start_reduce_scatter(const Tensor& output, const Tensor& input) = 0;
  // The sizes are those of each peer's part.
  virtual Pending start_all_to_all(const Tensor& output, const Tensor& input, Shape output_sizes,
                                   Shape input_sizes) = 0;
  // Either may wait for the other, so two ranks must never both send first.
  virtual void send(const Tensor& values, int64_t peer) = 0;
  virtual void receive(const Tensor& values, int64_t peer) = 0;
};

}  // namespace onefold
