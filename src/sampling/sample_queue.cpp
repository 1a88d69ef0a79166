#include "sampling/sample_queue.h"

#include <list>
#include <set>

#include "base/stop_signal.h"

namespace onefold {
namespace {

// An evaluation numbers its groups from 0 too.
int64_t ticket_of(const Draw& draw, const RolloutConfig& config) {
  return config.is_evaluation ? -1 - draw.group : draw.group;
}

}  // namespace

struct SampleQueue::State {
  struct Entry {
    Draw draw;
    int64_t answers;
    AnswerGroup group;
    std::optional<RewardTally> tally;  // once it is rewarded
  };

  struct Engine {
    std::unique_ptr<Channel> orders;
    int64_t answers = 0;  // given, and not yet back
  };

  // To the engine with the least to do, so that none idles while another has a backlog.
  void deal() {
    std::vector<std::vector<Order>> orders(engines.size());
    for (; !unassigned.empty(); unassigned.pop_front()) {
      const auto engine = std::ranges::min_element(engines, {}, &Engine::answers);
      if (engine->answers >= answers_per_engine) break;
      engine->answers += unassigned.front().answers;
      orders[engine - engines.begin()].push_back({.request = std::move(unassigned.front())});
    }
    for (size_t i = 0; i < engines.size(); ++i) {
      if (!orders[i].empty()) engines[i].orders->send(orders[i]);
    }
  }

  void receive(int64_t engine, EngineReport report) {
    if (is_closed) return;
    busy_seconds += report.busy_seconds;
    engines[engine].answers -= std::ssize(report.finished);
    for (Trajectory& answer : report.finished) {
      const int64_t ticket = answer.group;
      Entry& entry = entries.at(ticket);
      answer.group = entry.draw.group;
      entry.group.push_back(std::move(answer));
      if (std::ssize(entry.group) == entry.answers) unrewarded.insert(ticket);
    }
    deal();
  }

  std::vector<Engine> engines;
  int64_t answers_per_engine = 0;
  std::map<int64_t, Entry> entries;  // by ticket
  std::list<GroupRequest> unassigned;
  std::set<int64_t> unrewarded;  // the first is needed soonest
  double busy_seconds = 0;
  bool is_closed = false;
};

SampleQueue::SampleQueue(const World& job, const Roles& roles, const Limits& limits, const Encoder& encoder,
                         const Rewards& rewards)
    : replicas_(roles.sampler.data()), state_(std::make_shared<Monitor<State>>()) {
  for (int64_t engine = 0; engine < roles.engines(); ++engine) {
    auto orders = std::make_unique<Channel>(job, 0, roles.first_rank_of(engine));
    state_->update([&](State& state) {
      state.answers_per_engine = limits.answers_per_engine;
      state.engines.push_back({std::move(orders)});
    });
    reports_.push_back(std::make_unique<Channel>(job, roles.first_rank_of(engine), 0));
    reports_.back()->listen(
        [shared = state_, engine](std::string_view bytes) {
          shared->update([&](State& state) { state.receive(engine, from_wire<EngineReport>(bytes)); });
        },
        [shared = state_](const std::exception_ptr& error) { shared->fail(error); });
  }
  while (std::ssize(rewarders_) < limits.groups_in_reward) {
    rewarders_.emplace_back([this, &encoder, &rewards] {
      try {
        reward_groups(encoder, rewards);
      } catch (...) {
        state_->fail(std::current_exception());
      }
    });
  }
}

SampleQueue::~SampleQueue() {
  if (rewarders_.empty()) return;
  // The job has failed. A stop ends any reward that is still running.
  if (requested_stop() == 0) request_stop(SIGTERM);
  stop_rewarding();
}

void SampleQueue::reward_groups(const Encoder& encoder, const Rewards& rewards) const {
  const auto has_work = [](const State& state) { return state.is_closed || !state.unrewarded.empty(); };
  const auto take_next = [](State& state) {
    return state.is_closed ? nullptr
                           : &state.entries.at(state.unrewarded.extract(state.unrewarded.begin()).value());
  };
  // No other thread touches an entry's group until it has its tally.
  while (State::Entry* entry = state_->wait(has_work, take_next)) {
    Rollout rollout =
        rewarded(group_by_id(std::move(entry->group)), std::span(&entry->draw, 1), encoder, rewards);
    entry->group = std::move(rollout.groups.front());
    state_->update([&](State& /*state*/) { entry->tally = rollout.tally(); });
  }
}

void SampleQueue::add(std::span<const Draw> draws, const RolloutConfig& config) {
  state_->update([&](State& state) {
    const auto place = config.is_evaluation ? state.unassigned.begin() : state.unassigned.end();
    for (const Draw& draw : draws) {
      const int64_t ticket = ticket_of(draw, config);
      if (!state.entries.try_emplace(ticket, draw, config.answers).second) continue;
      const int64_t parts = std::min(config.answers, ceil_div(replicas_, std::ssize(draws)));
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t first = config.answers * part / parts;
        state.unassigned.insert(place, {draw.prompt->index, ticket, draw.prompt->tokens,
                                        (config.answers * (part + 1) / parts) - first,
                                        config.most_tokens_after(std::ssize(draw.prompt->tokens)), draw.key,
                                        config.sampling.rule, first});
      }
    }
    state.deal();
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
    for (const State::Engine& engine : state.engines) engine.orders->send(std::vector{order});
  });
}

double SampleQueue::take_busy_seconds() {
  return state_->update(
      [](State& state) { return ratio(std::exchange(state.busy_seconds, 0), state.engines.size()); });
}

void SampleQueue::stop_rewarding() {
  state_->update([](State& state) { state.is_closed = true; });
  for (std::thread& rewarder : std::exchange(rewarders_, {})) rewarder.join();
}

void SampleQueue::close() {
  stop_rewarding();
  order_all({.kind = Order::Kind::kEnd});
  state_->update([](State& state) {
    for (const State::Engine& engine : state.engines) engine.orders->close();
  });
  for (const auto& channel : reports_) channel->close();
}

}  // namespace onefold
