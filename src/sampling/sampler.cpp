#include "sampling/sampler.h"

#include "device/backend.h"
#include "sampling/sample_line.h"

namespace onefold {
namespace {

// Without the token that ended it, but with a stop string.
std::string text_of_answer(const Trajectory& answer, const Encoder& encoder) {
  const bool has_end_token = answer.finish_reason == FinishReason::kStop;
  return encoder.decode(answer.response().first(answer.response_length() - (has_end_token ? 1 : 0)),
                        /*keep_special_tokens=*/false);
}

}  // namespace

Rollout Sampler::run(std::span<const Draw> draws, const RolloutConfig& config, int64_t weight_version) {
  start(draws, config);
  return take(draws, config, weight_version, std::ssize(draws));
}

Rollout rewarded(std::vector<AnswerGroup> groups, std::span<const Draw> draws, const Encoder& encoder,
                 const Rewards& rewards) {
  Rollout rollout{std::move(groups)};
  Json samples = Json::array();
  for (size_t i = 0; i < draws.size(); ++i) {
    for (Trajectory& trajectory : rollout.groups[i]) {
      if (!trajectory.is_episode()) trajectory.response_text = text_of_answer(trajectory, encoder);
      if (!rewards.empty() && !trajectory.episode.has_failed) {
        samples.push_back(sample_line(trajectory, *draws[i].prompt));
        samples.back()["row"] = draws[i].prompt->row;
      }
      if (trajectory.is_episode()) trajectory.record.erase(kPickledEnvironment);
    }
  }
  std::vector<Rewarded> results = samples.empty() ? std::vector<Rewarded>() : rewards.score(samples);
  auto result = results.begin();
  for (AnswerGroup& group : rollout.groups) {
    RewardTally& tally = rollout.tallies.emplace_back();
    for (Trajectory& trajectory : group) {
      if (trajectory.episode.has_failed) {
        tally.add_failed_episode(trajectory.record["failure"]);
      } else if (rewards.empty()) {
        tally.add({.reward = 0});
      } else {
        trajectory.raw_reward = result->reward;
        trajectory.rewards_by_name = std::move(result->by_name);
        trajectory.reward_extras = std::move(result->extras);
        tally.add(*result++);
      }
    }
  }
  return rollout;
}

Rollout with_outlines(const World& world, const std::function<Rollout()>& compute) {
  Rollout whole;
  Rollout outlines = world.from_leader([&] {
    whole = compute();
    Rollout result{.tallies = whole.tallies};
    for (const AnswerGroup& group : whole.groups)
      std::ranges::transform(group, std::back_inserter(result.groups.emplace_back()), &Trajectory::outline);
    return result;
  });
  return std::move(world.leads() ? whole : outlines);
}

RewardTally Rollout::tally() const {
  RewardTally all;
  for (const RewardTally& of_group : tallies) all.add(of_group);
  return all;
}

std::vector<Draw> draw_each(const std::vector<Prompt>& prompts, RandomKey key) {
  std::vector<Draw> draws;
  draws.reserve(prompts.size());
  for (const Prompt& prompt : prompts)
    draws.push_back({std::make_shared<Prompt>(prompt), prompt.index, key / prompt.index});
  return draws;
}

void gather_fallbacks(const World& world) {
  for (const std::string& text : world.to_leader(backend().fallbacks())) backend().report_fallback(text);
}

}  // namespace onefold
