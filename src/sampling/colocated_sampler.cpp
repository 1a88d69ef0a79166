#include "sampling/colocated_sampler.h"

#include "base/stop_signal.h"
#include "device/backend.h"

namespace onefold {
namespace {

// The ranks of an engine go on while any of them has work and none was asked to stop.
bool goes_on(const RolloutEngine& engine, const Group& ranks) {
  enum Vote : uint8_t { kIdle, kBusy, kStop };
  throw_if_stop_requested();
  int32_t vote = engine.idle() ? kIdle : kBusy;
  if (requested_stop() != 0) vote = kStop;
  return ranks.max(to_tensor(std::vector{vote}, at::kCPU)).item<int32_t>() == kBusy;
}

}  // namespace

Rollout ColocatedSampler::take(std::span<const Draw> draws, const RolloutConfig& config,
                               int64_t weight_version, int64_t /*count*/) {
  backend().release_cached_memory();
  std::vector<Trajectory> trajectories = sample(draws, config, weight_version);
  backend().release_cached_memory();
  world().stop_together_if_requested();
  gather_fallbacks(world());

  if (!mesh_[Axis::kTensor].is_first()) trajectories.clear();
  trajectories = world().to_leader(std::move(trajectories));
  Rollout result = with_outlines(
      world(), [&] { return rewarded(group_by_id(std::move(trajectories)), draws, encoder_, rewards_); });
  // A stop cuts the rewards short.
  world().stop_together_if_requested();
  return result;
}

std::unique_ptr<Decoder> ColocatedSampler::resharded_model() {
  if (mesh_.layout() == model_.mesh().layout()) return nullptr;
  auto copy = std::make_unique<Decoder>(model_.spec(), model_.lora(), Trainable::kNothing, Placement{mesh_});
  if (!resharding_)
    resharding_.emplace(mesh_.all(), PlacedModel{model_.parameters()}, PlacedModel{copy->parameters()});
  resharding_->run(model_.parameters(), copy->parameters());
  return copy;
}

std::vector<Trajectory> ColocatedSampler::sample(std::span<const Draw> draws, const RolloutConfig& config,
                                                 int64_t weight_version) {
  const Group& replicas = mesh_[Axis::kData];
  int64_t longest_prompt = 0;
  for (const Draw& draw : draws) longest_prompt = std::max(longest_prompt, std::ssize(draw.prompt->tokens));
  const int64_t all_answers = std::ssize(draws) * config.answers;
  const std::unique_ptr<Decoder> copy = resharded_model();
  RolloutEngine engine(
      copy ? *copy : model_, config.sampling,
      limits_for(longest_prompt, ceil_div(std::ssize(draws), replicas.size()), config, limits_));
  // Equal numbers of answers, even if that divides a group.
  const int64_t begin = all_answers * replicas.rank() / replicas.size();
  const int64_t end = all_answers * (replicas.rank() + 1) / replicas.size();
  for (int64_t answer = begin; answer < end;) {
    const auto& [prompt, group, key] = draws[answer / config.answers];
    const int64_t first = answer % config.answers;
    const int64_t count = std::min(config.answers - first, end - answer);
    engine.add({prompt->index,
                group,
                prompt->tokens,
                count,
                config.most_tokens_after(std::ssize(prompt->tokens)),
                key,
                {},
                first});
    answer += count;
  }

  std::vector<Trajectory> trajectories;
  while (goes_on(engine, mesh_.engine_on_host())) {
    for (Trajectory& finished : engine.step(weight_version)) {
      trajectories.push_back(std::move(finished));
      // The other replicas are taken to be as far.
      progress_(std::ssize(trajectories) * all_answers / (end - begin), all_answers);
    }
  }
  return trajectories;
}

}  // namespace onefold
