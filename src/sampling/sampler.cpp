#include "sampling/sampler.h"

#include "device/backend.h"

namespace onefold {
namespace {

Json ids_of(std::span<const TokenId> ids) { return TokenIds(ids.begin(), ids.end()); }

}  // namespace

Rollout Sampler::run(std::span<const Draw> draws, const RolloutConfig& config, int64_t weight_version) {
  start(draws, config);
  return take(draws, config, weight_version, std::ssize(draws));
}

std::vector<AnswerGroup> group_by_id(std::vector<Trajectory> trajectories) {
  std::ranges::sort(trajectories, {}, [](const Trajectory& t) { return std::pair(t.group, t.sample); });
  std::vector<AnswerGroup> groups;
  for (Trajectory& trajectory : trajectories) {
    if (groups.empty() || groups.back().front().group != trajectory.group) groups.emplace_back();
    groups.back().push_back(std::move(trajectory));
  }
  return groups;
}

Rollout rewarded(std::vector<AnswerGroup> groups, std::span<const Draw> draws, const Encoder& encoder,
                 const Rewards& rewards) {
  Rollout rollout{std::move(groups)};
  Json samples = Json::array();
  for (size_t i = 0; i < draws.size(); ++i) {
    for (Trajectory& trajectory : rollout.groups[i]) {
      const auto text_tokens =
          trajectory.response().first(trajectory.response_length() - (trajectory.truncated() ? 0 : 1));
      trajectory.response_text = encoder.decode(text_tokens, /*keep_special_tokens=*/false);
      if (!rewards.empty()) samples.push_back(sample_line_with_row(trajectory, *draws[i].prompt));
    }
  }
  if (rewards.empty()) return rollout;
  std::vector<Rewarded> results = rewards.score(samples);
  auto result = results.begin();
  for (AnswerGroup& group : rollout.groups) {
    RewardTally& tally = rollout.tallies.emplace_back();
    for (Trajectory& trajectory : group) {
      trajectory.raw_reward = result->reward;
      trajectory.rewards_by_name = std::move(result->by_name);
      tally.add(*result++);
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

Json sample_line(const Trajectory& trajectory, const Prompt& prompt) {
  Json line{{"prompt_index", trajectory.prompt_index},
            {"group", trajectory.group},
            {"prompt", prompt.content},
            {"response", trajectory.response_text},
            {"label", prompt.label},
            {"finish_reason", trajectory.truncated() ? "length" : "stop"},
            {"reward", or_null(trajectory.shaped_reward())},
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

}  // namespace onefold
