#include "rl/reward_model_sampler.h"

#include "data/pairs.h"
#include "train/scorer.h"

namespace onefold {
namespace {

Conversation conversation_with(const Trajectory& answer, const Prompt& prompt) {
  const Json variables = prompt.template_variables.is_null() ? Json::object() : prompt.template_variables;
  if (answer.is_episode()) return {answer.record.at("messages"), variables, answer.images};
  Conversation conversation(prompt.messages, variables, answer.images);
  conversation.add_text("assistant", answer.response_text);
  return conversation;
}

void take_reward(Trajectory& answer, RewardTally& tally, const std::string& reason) {
  answer.raw_reward.reset();
  answer.rewards_by_name.erase(kRewardModel);
  tally.add_late_failure(formatted("{}: {}", kRewardModel, reason));
}

}  // namespace

Rollout RewardModelSampler::take(std::span<const Draw> draws, const RolloutConfig& config,
                                 int64_t weight_version, int64_t count) {
  Rollout rollout = inner_.take(draws, config, weight_version, count);
  const World& world = judge_.model.mesh().world();
  const std::vector<Example> transcripts = world.from_leader([&] { return transcripts_of(rollout, draws); });
  std::vector<Sample> samples;
  samples.reserve(transcripts.size());
  for (const Example& transcript : transcripts) samples.push_back(sample_of(transcript));
  const std::vector<float> scores =
      samples.empty()
          ? std::vector<float>()
          : to_vector<float>(score_samples(*judge_.model.load().model, samples, judge_.limit).logprobs);
  return with_outlines(world, [&] {
    add_scores(rollout, scores);
    return std::move(rollout);
  });
}

std::vector<Example> RewardModelSampler::transcripts_of(Rollout& rollout, std::span<const Draw> draws) const {
  const int64_t context = judge_.model.spec().max_positions;
  std::vector<Example> transcripts;
  for (size_t group = 0; group < rollout.groups.size(); ++group) {
    for (Trajectory& answer : rollout.groups[group]) {
      if (!answer.raw_reward) continue;
      const Prompt& prompt = *std::ranges::find(draws, answer.group, &Draw::group)->prompt;
      try {
        Example whole = judge_.encoder.transcript(conversation_with(answer, prompt));
        if (whole.length() > context)
          refuse("the conversation has {} tokens, and the model was made for {}", whole.length(), context);
        transcripts.push_back(scored_at_end(std::move(whole), judge_.padding));
      } catch (const Refusal& error) {
        take_reward(answer, rollout.tallies[group], error.what());
      }
    }
  }
  return transcripts;
}

void RewardModelSampler::add_scores(Rollout& rollout, const std::vector<float>& scores) const {
  auto next = scores.begin();
  for (size_t group = 0; group < rollout.groups.size(); ++group) {
    for (Trajectory& answer : rollout.groups[group]) {
      if (!answer.raw_reward) continue;
      const double score = *next++;
      answer.rewards_by_name[kRewardModel] = score;
      *answer.raw_reward += judge_.weight * score;
      if (!std::isfinite(score))
        take_reward(answer, rollout.tallies[group], formatted("it returned {}", score));
    }
  }
}

}  // namespace onefold
