#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "parallel/world.h"

namespace onefold::testing {

// Ranks as threads of one process, so that a test can try many layouts in a second. It is stricter than Gloo:
// a send waits for its receive, and calls that do not match fail.
class ThreadRanks {
 public:
  // Rethrows the first exception of any rank.
  void run(int64_t ranks, const std::function<void(const World&)>& body) {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] {
        try {
          body(World(rank, ranks, [&](const Shape& members, Traffic traffic) {
            return std::make_shared<Link>(*this, rank, members, traffic);
          }));
        } catch (...) {
          const std::scoped_lock lock(mutex_);
          if (!error_) error_ = std::current_exception();
          changed_.notify_all();
        }
      });
    }
    threads.clear();
    if (error_) std::rethrow_exception(error_);
  }

  // Of rank 0's messages, in order.
  std::vector<Traffic> traffic;
  int64_t largest_message = 0;  // in bytes, between two ranks

 private:
  struct Message {
    std::string_view kind;
    Tensor values;
  };
  using Route = std::tuple<Shape, Traffic, int64_t, int64_t>;

  class Link final : public Communicator {
   public:
    Link(ThreadRanks& post, int64_t rank, Shape members, Traffic traffic)
        : post_(post), rank_(rank), members_(std::move(members)), traffic_(traffic) {}

    void all_reduce(const Tensor& values, Reduction reduction) override {
      const Tensor all = at::stack(exchange("all-reduce", Tensors(members_.size(), values)));
      values.copy_(reduction == Reduction::kSum ? all.sum(0) : all.amax(0));
    }
    void broadcast(const Tensor& values, int64_t root) override {
      values.copy_(exchange("broadcast", Tensors(members_.size(), values))[root]);
    }
    void all_gather(const Tensor& output, const Tensor& input) override {
      output.copy_(at::stack(exchange("all-gather", Tensors(members_.size(), input))).flatten());
    }
    Pending start_reduce_scatter(const Tensor& output, const Tensor& input) override {
      const Tensor sum =
          at::stack(exchange("reduce-scatter", input.view({std::ssize(members_), -1}).unbind())).sum(0);
      output.fill_(std::nan(""));
      return [output, sum] { output.copy_(sum); };
    }
    Pending start_all_to_all(const Tensor& output, const Tensor& input, Shape output_sizes,
                             Shape input_sizes) override {
      const Tensors parts = exchange("all-to-all", input.split_with_sizes(input_sizes));
      if (!std::ranges::equal(parts, output_sizes, {}, &Tensor::numel))
        fail("the ranks disagree on an all-to-all's sizes");
      output.view(at::kByte).fill_(0xFF);
      return [output, parts] { output.copy_(at::cat(parts)); };
    }
    void send(const Tensor& values, int64_t peer) override {
      put(peer, {"send", values.clone()});
      take(peer, "receipt");
    }
    void receive(const Tensor& values, int64_t peer) override {
      values.copy_(take(peer, "send").view_as(values));
      put(peer, {"receipt", {}});
    }

   private:
    Tensors exchange(std::string_view kind, Tensors parts) {
      for (int64_t peer = 0; peer < std::ssize(parts); ++peer) put(peer, {kind, parts[peer].clone()});
      for (int64_t peer = 0; peer < std::ssize(parts); ++peer) parts[peer] = take(peer, kind);
      return parts;
    }
    void put(int64_t peer, Message message) {
      const std::scoped_lock lock(post_.mutex_);
      if (rank_ == 0) post_.traffic.push_back(traffic_);
      post_.largest_message = std::max(post_.largest_message, byte_count(message.values));
      post_.queues_[{members_, traffic_, rank_, members_[peer]}].push_back(std::move(message));
      post_.changed_.notify_all();
    }
    Tensor take(int64_t peer, std::string_view kind) {
      std::unique_lock lock(post_.mutex_);
      std::deque<Message>& queue = post_.queues_[{members_, traffic_, members_[peer], rank_}];
      post_.changed_.wait_for(lock, std::chrono::seconds(60), [&] { return !queue.empty() || post_.error_; });
      if (queue.empty()) fail("rank {} waits in vain for rank {}'s {}", rank_, members_[peer], kind);
      const Message message = queue.front();
      queue.pop_front();
      if (message.kind != kind)
        fail("rank {} is in a {} and rank {} in a {}", rank_, kind, members_[peer], message.kind);
      return message.values;
    }

    ThreadRanks& post_;
    int64_t rank_;
    Shape members_;
    Traffic traffic_;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Route, std::deque<Message>> queues_;
  std::exception_ptr error_;
};

}  // namespace onefold::testing
