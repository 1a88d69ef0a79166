#include "sampling/engine_server.h"

#include "base/monitor.h"
#include "base/stopwatch.h"
#include "parallel/channel.h"

namespace onefold {
namespace {

// The end of the two channels that an engine's leader holds.
class TrainerLink {
 public:
  explicit TrainerLink(const World& job) : orders_(job, 0, job.rank()), reports_(job, job.rank(), 0) {
    orders_.listen(
        [inbox = inbox_](std::string_view bytes) {
          inbox->update(
              [&](Orders& all) { std::ranges::move(from_wire<Orders>(bytes), std::back_inserter(all)); });
        },
        [inbox = inbox_](const std::exception_ptr& error) { inbox->fail(error); });
  }

  Orders take_orders(bool wait_for_one) const {
    return inbox_->wait([&](const Orders& all) { return !wait_for_one || !all.empty(); },
                        [](Orders& all) { return std::exchange(all, {}); });
  }
  void report(const EngineReport& report) const { reports_.send(report); }
  void close() {
    orders_.close();
    reports_.close();
  }

 private:
  Channel orders_;
  Channel reports_;
  std::shared_ptr<Monitor<Orders>> inbox_ = std::make_shared<Monitor<Orders>>();
};

class EngineServer {
 public:
  EngineServer(const World& job, const Roles& roles, const Decoder& model, Publisher& publisher,
               RolloutEngine& engine, bool in_lockstep)
      : mesh_(model.mesh()),
        ranks_(job.subset(roles.first_rank_of(mesh_.rank() / roles.sampler.engine_ranks()),
                          roles.sampler.engine_ranks())),
        publisher_(publisher),
        engine_(engine),
        in_lockstep_(in_lockstep),
        link_(ranks_.leads() ? std::make_unique<TrainerLink>(job) : nullptr) {}

  void run(const std::function<void()>& on_first_weights) {
    // The first order is always for weights.
    bool goes_on = exchange();
    on_first_weights();
    for (; goes_on; goes_on = exchange()) {
      if (is_busy_) step();
    }
    if (link_) link_->close();
  }

 private:
  // Between two steps: reports answers and follows orders. Most steps have neither, and cost one collective.
  // False at the end.
  bool exchange() {
    enum Vote : uint8_t { kIdle, kBusy, kHasNews };
    Orders orders = link_ ? link_->take_orders(/*wait_for_one=*/!is_busy_) : Orders();
    const Vote own = engine_.idle() ? kIdle : kBusy;
    const int64_t vote = ranks_.max(orders.empty() && report_.finished.empty() ? own : kHasNews);
    is_busy_ = vote == kBusy;
    if (vote != kHasNews) return true;

    report_.finished = ranks_.to_leader(std::move(report_.finished));
    // Also before a publication, so that its round is charged with the time spent in it.
    const bool publishes = std::ranges::count(orders, Order::Kind::kTakeWeights, &Order::kind) > 0;
    const bool has_answers = !report_.finished.empty();
    if (has_answers || publishes) link_->report(std::exchange(report_, {}));
    if (has_answers && in_lockstep_ && orders.empty()) orders = link_->take_orders(/*wait_for_one=*/true);
    for (const Order& order : ranks_.from_leader([&] { return std::move(orders); })) {
      if (order.kind == Order::Kind::kEnd) return false;
      follow(order);
    }
    is_busy_ = ranks_.any(!engine_.idle());
    return true;
  }

  void follow(const Order& order) {
    if (order.kind == Order::Kind::kTakeWeights) {
      publisher_.publish(order.version, &engine_);
      version_ = order.version;
      engine_.on_new_weights();
    } else if (order.replica == mesh_[Axis::kData].rank()) {
      order.apply_to(engine_);
    }
  }

  void step() {
    const Stopwatch watch;
    report_.finished = engine_.step(version_);
    if (!mesh_[Axis::kTensor].is_first()) report_.finished.clear();
    report_.busy_seconds += watch.seconds();
  }

  const Mesh& mesh_;
  World ranks_;  // of this engine
  Publisher& publisher_;
  RolloutEngine& engine_;
  bool in_lockstep_;
  std::unique_ptr<TrainerLink> link_;
  EngineReport report_;
  int64_t version_ = 0;
  int64_t requests_ = 0;
  bool is_busy_ = false;
};

}  // namespace

void serve_engine(const World& job, const Roles& roles, const Decoder& model, Publisher& publisher,
                  const SamplingConfig& sampling, const SchedulerLimits& limits, bool in_lockstep,
                  const std::function<void()>& on_first_weights) {
  RolloutEngine engine(model, sampling, limits);
  EngineServer(job, roles, model, publisher, engine, in_lockstep).run(on_first_weights);
}

}  // namespace onefold
