#include "sampling/sample_queue.h"

#include <set>

#include "base/stop_signal.h"

namespace onefold {
namespace {

std::map<int64_t, Orders> orders_to_go_on(const auto& engines) {
  std::map<int64_t, Orders> by_engine;
  for (const int64_t engine : engines) by_engine[engine].push_back({.kind = Order::Kind::kGoOn});
  return by_engine;
}

}  // namespace

struct SampleQueue::State {
  struct Entry {
    Draw draw;
    AnswerGroup group;
    std::optional<RewardTally> tally;  // once it is rewarded
  };

  // For the driver.
  struct News {
    std::vector<std::pair<std::vector<Draw>, RolloutConfig>> batches;
    std::vector<Trajectory> turns;
    std::set<int64_t> engines;  // from which those came
  };

  std::vector<std::unique_ptr<Channel>> orders;  // by engine
  News news;
  std::map<int64_t, Entry> entries;  // by ticket
  std::set<int64_t> unrewarded;      // the first is needed soonest
  double busy_seconds = 0;
  bool is_closed = false;
};

SampleQueue::SampleQueue(const World& job, const Roles& roles, const Limits& limits, const Encoder& encoder,
                         const Rewards& rewards, const EpisodeSetup& episodes)
    : replicas_per_engine_(roles.sampler.data() / roles.engines()),
      state_(std::make_shared<Monitor<State>>()) {
  for (int64_t engine = 0; engine < roles.engines(); ++engine) {
    auto orders = std::make_unique<Channel>(job, 0, roles.first_rank_of(engine));
    state_->update([&](State& state) { state.orders.push_back(std::move(orders)); });
    reports_.push_back(std::make_unique<Channel>(job, roles.first_rank_of(engine), 0));
    reports_.back()->listen(
        [shared = state_, engine](std::string_view bytes) {
          auto report = from_wire<EngineReport>(bytes);
          shared->update([&](State& state) {
            state.busy_seconds += report.busy_seconds;
            if (!report.finished.empty()) state.news.engines.insert(engine);
            std::ranges::move(report.finished, std::back_inserter(state.news.turns));
          });
        },
        [shared = state_](const std::exception_ptr& error) { shared->fail(error); });
  }
  start_thread([this, &episodes, replicas = roles.sampler.data(), limits] {
    EpisodeDriver driver(episodes, replicas, limits.room);
    drive(driver, limits.in_lockstep);
  });
  for (int64_t i = 0; i < limits.groups_in_reward; ++i)
    start_thread([this, &encoder, &rewards] { reward_groups(encoder, rewards); });
}

SampleQueue::~SampleQueue() {
  if (threads_.empty()) return;
  // The job has failed. A stop ends any reward that is still running.
  if (requested_stop() == 0) request_stop(SIGTERM);
  stop_threads();
}

void SampleQueue::start_thread(std::function<void()> work) {
  threads_.emplace_back([this, work = std::move(work)] {
    try {
      work();
    } catch (...) {
      state_->fail(std::current_exception());
    }
  });
}

void SampleQueue::drive(EpisodeDriver& driver, bool in_lockstep) const {
  const auto has_news = [](const State& state) {
    return state.is_closed || !state.news.batches.empty() || !state.news.turns.empty();
  };
  const auto take_news = [](State& state) {
    return state.is_closed ? std::nullopt : std::optional(std::exchange(state.news, {}));
  };
  // The environment cannot wake this thread.
  const auto patience = [&] { return std::chrono::milliseconds(driver.awaits_environment() ? 3 : 100); };
  while (auto news = state_->wait_for(patience(), has_news, take_news)) {
    for (const auto& [draws, config] : news->batches) driver.add(draws, config);
    for (Trajectory& turn : news->turns) driver.receive(std::move(turn));
    if (in_lockstep) driver.await_quick_calls();
    std::map<int64_t, Orders> by_engine =
        in_lockstep ? orders_to_go_on(news->engines) : std::map<int64_t, Orders>();
    driver.listen(0);
    for (Order& order : driver.take_orders())
      by_engine[order.replica / replicas_per_engine_].push_back(std::move(order));
    std::vector<EpisodeDriver::Played> played = driver.take_groups();
    if (by_engine.empty() && played.empty()) continue;
    state_->update([&](State& state) {
      for (const auto& [engine, orders] : by_engine) state.orders[engine]->send(orders);
      for (auto& [ticket, group] : played) {
        state.entries.at(ticket).group = std::move(group);
        state.unrewarded.insert(ticket);
      }
    });
  }
}

void SampleQueue::reward_groups(const Encoder& encoder, const Rewards& rewards) const {
  const auto has_work = [](const State& state) { return state.is_closed || !state.unrewarded.empty(); };
  const auto take_next = [](State& state) {
    return state.is_closed ? nullptr
                           : &state.entries.at(state.unrewarded.extract(state.unrewarded.begin()).value());
  };
  // No other thread touches an entry's group until it has its tally.
  while (State::Entry* entry = state_->wait(has_work, take_next)) {
    Rollout rollout = rewarded({std::move(entry->group)}, std::span(&entry->draw, 1), encoder, rewards);
    entry->group = std::move(rollout.groups.front());
    state_->update([&](State& /*state*/) { entry->tally = rollout.tally(); });
  }
}

void SampleQueue::add(std::span<const Draw> draws, const RolloutConfig& config) {
  state_->update([&](State& state) {
    std::vector<Draw> fresh;
    std::ranges::copy_if(draws, std::back_inserter(fresh), [&](const Draw& draw) {
      return state.entries.try_emplace(ticket_of(draw, config), draw).second;
    });
    state.news.batches.emplace_back(std::move(fresh), config);
  });
}

Rollout SampleQueue::take(std::span<const Draw> draws, const RolloutConfig& config, int64_t count) {
  std::vector<int64_t> ready;
  const auto has_enough = [&](const State& state) {
    ready.clear();
    for (const Draw& draw : draws) {
      const auto entry = state.entries.find(ticket_of(draw, config));
      if (entry != state.entries.end() && entry->second.tally && std::ssize(ready) < count)
        ready.push_back(entry->first);
    }
    return std::ssize(ready) == count || requested_stop() != 0;
  };
  return state_->wait(has_enough, [&](State& state) {
    Rollout rollout;
    if (std::ssize(ready) < count) return rollout;
    for (const int64_t ticket : ready) {
      State::Entry entry = std::move(state.entries.extract(ticket).mapped());
      rollout.groups.push_back(std::move(entry.group));
      rollout.tallies.push_back(entry.tally.value_or(RewardTally()));
    }
    return rollout;
  });
}

void SampleQueue::order_all(const Order& order) {
  state_->update([&](State& state) {
    for (const auto& channel : state.orders) channel->send(std::vector{order});
  });
}

double SampleQueue::take_busy_seconds() {
  return state_->update(
      [](State& state) { return ratio(std::exchange(state.busy_seconds, 0), state.orders.size()); });
}

void SampleQueue::stop_threads() {
  state_->update([](State& state) { state.is_closed = true; });
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

void SampleQueue::close() {
  stop_threads();
  order_all({.kind = Order::Kind::kEnd});
  state_->update([](State& state) {
    for (const auto& channel : state.orders) channel->close();
  });
  for (const auto& channel : reports_) channel->close();
}

}  // namespace onefold
