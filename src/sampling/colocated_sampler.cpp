#include "sampling/colocated_sampler.h"

#include "base/stop_signal.h"
#include "device/backend.h"
#include "sampling/engine_loop.h"
#include "sampling/episode_driver.h"

namespace onefold {

Rollout ColocatedSampler::take(std::span<const Draw> draws, const RolloutConfig& config,
                               int64_t weight_version, int64_t /*count*/) {
  backend().release_cached_memory();
  std::vector<AnswerGroup> groups = sample(draws, config, weight_version);
  backend().release_cached_memory();
  world().stop_together_if_requested();
  gather_fallbacks(world());

  Rollout result =
      with_outlines(world(), [&] { return rewarded(std::move(groups), draws, encoder_, rewards_); });
  // A stop cuts the rewards short.
  world().stop_together_if_requested();
  return result;
}

std::unique_ptr<Decoder> ColocatedSampler::resharded_model() {
  if (mesh_.layout() == model_.mesh().layout()) return nullptr;
  if (mesh_.layout().has_shards_of(model_.mesh().layout())) {
    return std::make_unique<Decoder>(model_.spec(), model_.lora(), Trainable::kNothing,
                                     Placement{.mesh = mesh_, .lender = &model_.parameters()},
                                     model_.image_stores());
  }
  auto copy = std::make_unique<Decoder>(model_.spec(), model_.lora(), Trainable::kNothing, Placement{mesh_},
                                        model_.image_stores());
  if (!resharding_)
    resharding_.emplace(mesh_.all(), PlacedModel{model_.parameters()}, PlacedModel{copy->parameters()});
  resharding_->run(model_.parameters(), copy->parameters());
  return copy;
}

std::vector<AnswerGroup> ColocatedSampler::sample(std::span<const Draw> draws, const RolloutConfig& config,
                                                  int64_t weight_version) {
  constexpr double kSecondsIdle = 0.1;
  const int64_t replicas = mesh_[Axis::kData].size();
  int64_t longest_prompt = 0;
  for (const Draw& draw : draws) longest_prompt = std::max(longest_prompt, std::ssize(draw.prompt->tokens));
  const int64_t all = std::ssize(draws) * config.answers;
  const std::unique_ptr<Decoder> copy = resharded_model();
  const SchedulerLimits limits =
      limits_for(longest_prompt, ceil_div(std::ssize(draws), replicas), config, limits_);
  RolloutEngine engine(copy ? *copy : model_, config.sampling, limits);

  const bool fits_at_once = all <= std::min(episodes_.rules.most_open, replicas * limits.running_sequences);
  EpisodeDriver driver(
      episodes_, replicas,
      config.is_multi_turn && !fits_at_once ? std::optional(limits.running_sequences) : std::nullopt,
      std::exchange(episodes_played_, episodes_played_ + all));
  if (world().leads()) driver.add(draws, config);
  EngineLoop loop{.is_interactive = config.is_multi_turn, .weight_version = weight_version};
  loop.exchange = [&](std::vector<EngineReport> reports) {
    const int64_t ended = driver.ended_episodes();
    for (EngineReport& report : reports) {
      for (Trajectory& turn : report.finished) driver.receive(std::move(turn));
    }
    // An accelerator's runs are not the same bit for bit in any case.
    if (backend().profile().is_host()) driver.await_quick_calls();
    driver.listen(are_all_idle(reports) ? kSecondsIdle : 0);
    if (config.is_multi_turn && driver.ended_episodes() > ended) progress_(driver.ended_episodes(), all);
    Orders orders = driver.take_orders();
    if (driver.is_idle() || requested_stop() != 0) orders = {{.kind = Order::Kind::kEnd}};
    return orders;
  };
  // The other replicas are taken to be as far.
  const int64_t rank = mesh_[Axis::kData].rank();
  const int64_t own = (all * (rank + 1) / replicas) - (all * rank / replicas);
  if (!config.is_multi_turn) loop.progress = [&](int64_t finished) { progress_(finished * all / own, all); };
  run_engines(mesh_, engine, loop);

  std::vector<AnswerGroup> groups;
  for (EpisodeDriver::Played& played : driver.take_groups()) groups.push_back(std::move(played.group));
  std::ranges::sort(groups, {}, [](const AnswerGroup& group) { return group.front().group; });
  return groups;
}

}  // namespace onefold
