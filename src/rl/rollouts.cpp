#include "rl/rollouts.h"

#include "base/stop_signal.h"
#include "base/text.h"
#include "device/backend.h"

namespace onefold {
namespace {

Json ids_of(std::span<const TokenId> ids) { return TokenIds(ids.begin(), ids.end()); }

}  // namespace

Rollout RolloutWorker::run(std::span<const Draw> draws, const RolloutConfig& config,
                           int64_t weight_version) const {
  backend().release_cached_memory();
  Rollout rollout{group_by_id(sample(draws, config, weight_version))};
  backend().release_cached_memory();
  if (!rewards_.empty()) reward(draws, rollout);
  return rollout;
}

std::vector<Trajectory> RolloutWorker::sample(std::span<const Draw> draws, const RolloutConfig& config,
                                              int64_t weight_version) const {
  int64_t longest_prompt = 0;
  for (const Draw& draw : draws) longest_prompt = std::max(longest_prompt, std::ssize(draw.prompt->tokens));
  SchedulerLimits limits = limits_;
  limits.blocks =
      std::min(limits.blocks, blocks_without_waiting(longest_prompt, std::ssize(draws), config, limits));
  RolloutEngine engine(model_, config.sampling, limits);
  for (const auto& [prompt, group, key] : draws) {
    engine.add({prompt->index, group, prompt->tokens, config.answers, config.max_new_tokens, key});
  }

  std::vector<Trajectory> trajectories;
  while (!engine.idle()) {
    throw_if_stop_requested();
    for (Trajectory& finished : engine.step(weight_version)) {
      const auto text_tokens =
          finished.response().first(finished.response_length() - (finished.truncated() ? 0 : 1));
      finished.response_text = encoder_.decode(text_tokens, /*keep_special_tokens=*/false);
      trajectories.push_back(std::move(finished));
      progress_(std::ssize(trajectories), std::ssize(draws) * config.answers);
    }
  }
  return trajectories;
}

void RolloutWorker::reward(std::span<const Draw> draws, Rollout& rollout) const {
  Json samples = Json::array();
  for (size_t i = 0; i < draws.size(); ++i) {
    for (const Trajectory& trajectory : rollout.groups[i]) {
      samples.push_back(sample_line(trajectory, *draws[i].prompt));
      samples.back()["row"] = draws[i].prompt->row;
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

int64_t blocks_without_waiting(int64_t longest_prompt, int64_t groups, const RolloutConfig& config,
                               const SchedulerLimits& limits) {
  const int64_t running =
      std::min(groups * config.answers, std::max(limits.running_sequences, config.answers));
  return running * (ceil_div(longest_prompt + config.max_new_tokens, limits.block_tokens) + 1);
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

std::vector<int64_t> reported_ks(int64_t group_size) {
  std::vector<int64_t> ks;
  for (int64_t k = 1; k < group_size; k *= 2) ks.push_back(k);
  ks.push_back(group_size);
  return ks;
}

Json evaluation_of(const std::vector<AnswerGroup>& groups) {
  Mean reward;
  for (const AnswerGroup& group : groups) {
    for (const Trajectory& trajectory : group) {
      if (trajectory.raw_reward) reward.add(*trajectory.raw_reward);
    }
  }
  Json result{{"reward", reward.value()}};
  for (const int64_t k : reported_ks(std::ssize(groups.front()))) {
    Mean passed;
    for (const AnswerGroup& group : groups) passed.add(pass_at_k(group, k));
    result[formatted("pass@{}", k)] = passed.value();
  }
  return result;
}

}  // namespace onefold
