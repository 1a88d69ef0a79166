#include "rl/rollouts.h"

#include "base/stop_signal.h"
#include "base/text.h"
#include "device/backend.h"
#include "model/reshard.h"

namespace onefold {
namespace {

Json ids_of(std::span<const TokenId> ids) { return TokenIds(ids.begin(), ids.end()); }

// The ranks of an engine go on while any of them has work and none was asked to stop.
bool goes_on(const RolloutEngine& engine, const Group& ranks) {
  enum Vote : uint8_t { kIdle, kBusy, kStop };
  throw_if_stop_requested();
  int32_t vote = engine.idle() ? kIdle : kBusy;
  if (requested_stop() != 0) vote = kStop;
  if (ranks.size() > 1) vote = ranks.max(to_tensor(std::vector{vote}, backend().device())).item<int32_t>();
  return vote == kBusy;
}

}  // namespace

Rollout RolloutWorker::run(std::span<const Draw> draws, const RolloutConfig& config,
                           int64_t weight_version) const {
  backend().release_cached_memory();
  std::vector<Trajectory> trajectories = sample(draws, config, weight_version);
  backend().release_cached_memory();
  world().stop_together_if_requested();

  if (!mesh_[Axis::kTensor].is_first()) trajectories.clear();
  trajectories = world().to_leader(std::move(trajectories));
  Rollout result = world().from_leader([&] {
    for (Trajectory& trajectory : trajectories) {
      const auto text_tokens =
          trajectory.response().first(trajectory.response_length() - (trajectory.truncated() ? 0 : 1));
      trajectory.response_text = encoder_.decode(text_tokens, /*keep_special_tokens=*/false);
    }
    Rollout rollout{group_by_id(std::move(trajectories))};
    if (!rewards_.empty()) reward(draws, rollout);
    return rollout;
  });
  // A stop cuts the rewards short.
  world().stop_together_if_requested();
  return result;
}

std::unique_ptr<Decoder> RolloutWorker::resharded_model() const {
  if (mesh_.layout() == model_.mesh().layout()) return nullptr;
  auto copy = std::make_unique<Decoder>(model_.spec(), model_.lora(), Trainable::kNothing, Placement{mesh_});
  reshard(model_.parameters(), copy->parameters());
  return copy;
}

std::vector<Trajectory> RolloutWorker::sample(std::span<const Draw> draws, const RolloutConfig& config,
                                              int64_t weight_version) const {
  const Group& replicas = mesh_[Axis::kData];
  int64_t longest_prompt = 0;
  for (const Draw& draw : draws) longest_prompt = std::max(longest_prompt, std::ssize(draw.prompt->tokens));
  const std::unique_ptr<Decoder> copy = resharded_model();
  RolloutEngine engine(
      copy ? *copy : model_, config.sampling,
      limits_for(longest_prompt, ceil_div(std::ssize(draws), replicas.size()), config, limits_));
  int64_t own_answers = 0;
  for (int64_t i = replicas.rank(); i < std::ssize(draws); i += replicas.size()) {
    const auto& [prompt, group, key] = draws[i];
    engine.add({prompt->index, group, prompt->tokens, config.answers, config.max_new_tokens, key});
    own_answers += config.answers;
  }

  const int64_t all_answers = std::ssize(draws) * config.answers;
  std::vector<Trajectory> trajectories;
  while (goes_on(engine, mesh_[Axis::kEngine])) {
    for (Trajectory& finished : engine.step(weight_version)) {
      trajectories.push_back(std::move(finished));
      // The other replicas are taken to be as far.
      progress_(std::ssize(trajectories) * all_answers / own_answers, all_answers);
    }
  }
  return trajectories;
}

void RolloutWorker::reward(std::span<const Draw> draws, Rollout& rollout) const {
  Json samples = Json::array();
  for (size_t i = 0; i < draws.size(); ++i) {
    for (const Trajectory& trajectory : rollout.groups[i]) {
      samples.push_back(sample_line_with_row(trajectory, *draws[i].prompt));
    }
  }
  std::vector<Rewarded> results = rewards_.score(samples);

  auto result = results.begin();
  for (AnswerGroup& group : rollout.groups) {
    for (Trajectory& trajectory : group) {
      trajectory.raw_reward = result->reward;
      trajectory.rewards_by_name = std::move(result->by_name);
      rollout.tally.add(*result++);
    }
  }
}

std::vector<Draw> draw_each(const std::vector<Prompt>& prompts, RandomKey key) {
  std::vector<Draw> draws;
  draws.reserve(prompts.size());
  for (const Prompt& prompt : prompts) draws.push_back({&prompt, prompt.index, key / prompt.index});
  return draws;
}

SchedulerLimits limits_for(int64_t longest_prompt, int64_t groups, const RolloutConfig& config,
                           SchedulerLimits limits) {
  limits.largest_group = config.answers;
  limits.running_sequences = std::min(limits.running_sequences, groups * config.answers);
  const int64_t blocks_each = ceil_div(longest_prompt + config.max_new_tokens, limits.block_tokens) + 1;
  limits.blocks = std::min(limits.blocks, limits.slots() * blocks_each);
  return limits;
}

Json sample_line(const Trajectory& trajectory, const Prompt& prompt) {
  Json line{{"prompt_index", trajectory.prompt_index},
            {"group", trajectory.group},
            {"prompt", prompt.content},
            {"response", trajectory.response_text},
            {"label", prompt.label},
            {"finish_reason", trajectory.truncated() ? "length" : "stop"},
            {"reward", or_null(shaped_reward(trajectory))},
            {"rewards", trajectory.rewards_by_name},
            {"prompt_ids", ids_of(trajectory.prompt())},
            {"response_ids", ids_of(trajectory.response())},
            {"logprobs", trajectory.logprobs}};
  if (!trajectory.cutoffs.empty()) line["cutoffs"] = trajectory.cutoffs;
  return line;
}

Json sample_line_with_row(const Trajectory& trajectory, const Prompt& prompt) {
  Json line = sample_line(trajectory, prompt);
  line["row"] = prompt.row;
  return line;
}

std::vector<int64_t> reported_ks(int64_t group_size) {
  std::vector<int64_t> ks;
  for (int64_t k = 1; k < group_size; k *= 2) ks.push_back(k);
  ks.push_back(group_size);
  return ks;
}

double mean_reward(const std::vector<AnswerGroup>& groups) {
  Mean reward;
  for (const AnswerGroup& group : groups) {
    for (const Trajectory& trajectory : group) {
      if (trajectory.raw_reward) reward.add(*trajectory.raw_reward);
    }
  }
  return reward.value();
}

Json evaluation_of(const std::vector<AnswerGroup>& groups) {
  Json result{{"reward", mean_reward(groups)}};
  for (const int64_t k : reported_ks(std::ssize(groups.front()))) {
    Mean passed;
    for (const AnswerGroup& group : groups) passed.add(pass_at_k(group, k));
    result[formatted("pass@{}", k)] = passed.value();
  }
  return result;
}

}  // namespace onefold
