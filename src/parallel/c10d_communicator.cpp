#include "parallel/c10d_communicator.h"

#include <set>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/progress.h"

namespace onefold {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

template <typename Action>
auto guarded(const char* name, const Action& action) {
  try {
    return action();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    throw PeerLost(formatted("{} failed: {}", name, error.what_without_backtrace()));
  } catch (const std::runtime_error& error) {
    throw PeerLost(formatted("{} failed: {}", name, error.what()));
  }
}

// The wait's deadline is the host's watchdog, which knows whether the other ranks are still at work.
void complete(const char* name, const std::function<Work()>& start) {
  guarded(name, [&] { return start()->wait(); });
  mark_progress();
}

// Holds the tensors until it is done.
Pending started(const char* name, const Tensors& tensors, const std::function<Work()>& start) {
  return [name, tensors, work = guarded(name, start)] { complete(name, [&] { return Work(work); }); };
}

class C10dCommunicator final : public Communicator {
 public:
  C10dCommunicator(c10d::Backend* backend, Meet meet)
      : backend_(c10::intrusive_ptr<c10d::Backend>::reclaim_copy(backend)), meet_(std::move(meet)) {}

  void all_reduce(const Tensor& values, Reduction reduction) override {
    Tensors tensors{values};
    c10d::AllreduceOptions options;
    options.reduceOp = reduction == Reduction::kSum ? c10d::ReduceOp::SUM : c10d::ReduceOp::MAX;
    complete("an all-reduce", [&] { return after_meeting().allreduce(tensors, options); });
  }

  void broadcast(const Tensor& values, int64_t root) override {
    Tensors tensors{values};
    complete("a broadcast", [&] { return after_meeting().broadcast(tensors, {.rootRank = root}); });
  }

  void all_gather(const Tensor& output, const Tensor& input) override {
    Tensors tensors{output, input};
    complete("an all-gather", [&] { return after_meeting()._allgather_base(tensors[0], tensors[1]); });
  }

  Pending start_reduce_scatter(const Tensor& output, const Tensor& input) override {
    Tensors tensors{output, input};
    return started("a reduce-scatter", tensors,
                   [&] { return after_meeting()._reduce_scatter_base(tensors[0], tensors[1]); });
  }

  Pending start_all_to_all(const Tensor& output, const Tensor& input, Shape output_sizes,
                           Shape input_sizes) override {
    Tensors tensors{output, input};
    return started("an all-to-all", tensors, [&] {
      return after_meeting().alltoall_base(tensors[0], tensors[1], output_sizes, input_sizes);
    });
  }

  void send(const Tensor& values, int64_t peer) override {
    Tensors tensors{values};
    complete("a send", [&] { return after_meeting(peer).send(tensors, static_cast<int>(peer), /*tag=*/0); });
  }

  void receive(const Tensor& values, int64_t peer) override {
    Tensors tensors{values};
    complete("a receive",
             [&] { return after_meeting(peer).recv(tensors, static_cast<int>(peer), /*tag=*/0); });
  }

 private:
  c10d::Backend& after_meeting(std::optional<int64_t> peer = std::nullopt) {
    if (meet_ && met_.insert(peer).second) meet_(peer);
    return *backend_;
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  Meet meet_;
  std::set<std::optional<int64_t>> met_;
};

}  // namespace

const std::type_info& c10d_backend_type() { return typeid(c10d::Backend); }

std::shared_ptr<Communicator> c10d_communicator(void* backend, Meet meet) {
  return std::make_shared<C10dCommunicator>(static_cast<c10d::Backend*>(backend), std::move(meet));
}

}  // namespace onefold
