#include "sampling/episode_driver.h"

#include <algorithm>

#include "base/progress.h"

namespace onefold {
namespace {

constexpr double kQuickSeconds = 0.25;

// The answers to one prompt are one request, which computes it once.
bool joins(const Order& order, const Order& earlier) {
  const auto alike = [](const Order& one) {
    const GroupRequest& r = one.request;
    return std::tie(one.kind, one.replica, r.group, r.max_new_tokens, r.rule, r.ignores_stop_tokens,
                    r.stop_strings, r.prompt);
  };
  const GroupRequest& first = earlier.request;
  return order.kind == Order::Kind::kSample && order.request.id == first.id + first.answers &&
         order.request.first_sample == first.first_sample + first.answers &&
         order.request.key.bits() == first.key.bits() && alike(order) == alike(earlier);
}

}  // namespace

void EpisodeDriver::add(std::span<const Draw> draws, const RolloutConfig& config) {
  for (const Draw& draw : draws) groups_.try_emplace(ticket_of(draw, config), draw, config);
  patience_ = {};
  // Equal numbers of episodes, even if that divides a group.
  const auto place = config.is_evaluation ? unopened_.begin() : unopened_.end();
  const int64_t all = std::ssize(draws) * config.answers;
  for (int64_t replica = 0, episode = 0; replica < replicas_; ++replica) {
    for (const int64_t end = all * (replica + 1) / replicas_; episode < end;) {
      const int64_t first = episode % config.answers;
      const int64_t count = std::min(config.answers - first, end - episode);
      unopened_.insert(place, {ticket_of(draws[episode / config.answers], config), first, first + count,
                               room_ ? std::nullopt : std::optional(replica)});
      episode += count;
    }
  }
}

Shape EpisodeDriver::active_loads() const {
  Shape loads(replicas_);
  for (const auto& [id, one] : open_)
    loads[one.replica] += one.away && one.away->seconds() > kQuickSeconds ? 0 : 1;
  return loads;
}

void EpisodeDriver::open_episodes() {
  if (unopened_.empty()) return;
  Shape loads = active_loads();
  while (!unopened_.empty() && std::ssize(open_) < setup_.rules.most_open) {
    Part& part = unopened_.front();
    // To the replica with the least to do, so that none idles while another has a backlog.
    const auto idlest = std::ranges::min_element(loads);
    if (!part.replica && *idlest >= room_) return;
    const int64_t replica = part.replica.value_or(idlest - loads.begin());
    part.replica = replica;
    ++loads[replica];
    const Group& group = groups_.at(part.ticket);
    const int64_t id = next_id_++;
    open_[id] = {Episode::open({id, part.next_sample, group.draw, group.config, setup_}), part.ticket,
                 replica};
    if (++part.next_sample == part.end_sample) unopened_.pop_front();
    empty_outbox(id);
  }
}

void EpisodeDriver::empty_outbox(int64_t id) {
  auto& [episode, ticket, replica, away] = open_.at(id);
  auto [request, messages, result] = episode->take_outbox();
  std::ranges::move(messages, std::back_inserter(messages_));
  if (request) {
    orders_[id] = {.replica = replica, .request = std::move(*request)};
    away.reset();
  }
  if (!result) return;

  if (setup_.environment) {
    messages_.push_back({{"episode", id}, {"do", "release"}});
    orders_[id] = {Order::Kind::kAbort, replica, {.id = id}};
  }
  ++ended_;
  const auto group = groups_.find(ticket);
  open_.erase(id);
  AnswerGroup& ended = group->second.ended;
  const Images& images = group->second.draw.prompt->images;
  result->images = images_in(result->tokens, images);
  for (Trajectory& branch : result->branches) branch.images = images_in(branch.tokens, images);
  ended.push_back(std::move(*result));
  if (std::ssize(ended) < group->second.config.answers) return;
  std::ranges::sort(ended, {}, &Trajectory::sample);
  played_.push_back({group->first, std::move(ended)});
  groups_.erase(group);
}

// An agent may have ended while its turn was sampled.
void EpisodeDriver::receive(Trajectory turn) {
  const int64_t id = turn.request;
  if (!open_.contains(id)) return;
  open_[id].away.emplace();
  open_[id].episode->on_turn(std::move(turn));
  empty_outbox(id);
}

void EpisodeDriver::send_messages() {
  open_episodes();
  if (!messages_.empty()) setup_.environment->send(std::exchange(messages_, Json::array()));
}

bool EpisodeDriver::awaits_call() const {
  return std::ranges::any_of(open_, [](const auto& one) { return one.second.episode->awaits_call(); });
}

bool EpisodeDriver::awaits_environment() const {
  return setup_.rules.kind == EpisodeKind::kAgent ? !open_.empty() : setup_.environment && awaits_call();
}

bool EpisodeDriver::take_messages(double seconds) {
  // Each call has a deadline of its own.
  mark_progress();
  const Json messages = setup_.environment->receive(seconds);
  for (const Json& message : messages) {
    const int64_t id = message["episode"];
    if (!open_.contains(id)) continue;
    open_[id].episode->on_message(message);
    empty_outbox(id);
  }
  send_messages();
  return !messages.empty();
}

void EpisodeDriver::listen(double seconds) {
  send_messages();
  if (awaits_environment()) take_messages(orders_.empty() ? seconds : 0);
}

void EpisodeDriver::await_quick_calls() {
  constexpr double kShareOfTime = 0.1;
  for (send_messages(); !patience_.is_lost && setup_.environment && awaits_call();) {
    const Stopwatch watch;
    const bool was_quick = take_messages(kQuickSeconds);
    patience_.seconds_awaited += watch.seconds();
    patience_.is_lost =
        !was_quick || patience_.seconds_awaited > 1 + (kShareOfTime * patience_.watch.seconds());
  }
}

Orders EpisodeDriver::take_orders() {
  send_messages();
  Orders orders;
  for (auto& [id, order] : std::exchange(orders_, {})) {
    if (!orders.empty() && joins(order, orders.back())) {
      ++orders.back().request.answers;
    } else {
      orders.push_back(std::move(order));
    }
  }
  return orders;
}

}  // namespace onefold
