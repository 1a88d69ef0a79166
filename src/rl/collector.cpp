#include "rl/collector.h"

#include <map>

#include "base/log.h"
#include "rl/advantages.h"
#include "sampling/episode_metrics.h"

namespace onefold {

std::vector<Draw> Collector::draws_of(int64_t round, int64_t first_draw, int64_t count) {
  std::vector<Draw> draws;
  for (int64_t draw = first_draw; draw < first_draw + count; ++draw) {
    draws.push_back({std::make_shared<Prompt>(prompt_of(draw)), draw,
                     RandomKey(config_.seed) / "sampling" / round / draw});
  }
  return draws;
}

void Collector::start(int64_t round, int64_t first_draw) {
  round_ = {round, first_draw, first_draw};
  for (int64_t ahead = 0; ahead <= config_.rounds_ahead && round + ahead <= config_.last_round; ++ahead) {
    sampler_.start(draws_of(round + ahead, first_draw + (ahead * config_.groups), config_.groups),
                   config_.rollout);
  }
}

std::vector<AnswerGroup> Collector::next_chunk() {
  std::vector<AnswerGroup> groups = config_.dynamic_tries > 0 ? take_unequal_groups() : take_chunk();
  ++round_.chunks_taken;
  if (!is_done()) return groups;
  round_.tally.report_failures(forgives_failure());
  has_last_round_failed_ = round_.tally.all_failed();
  return groups;
}

// One prompt says nothing about the reward, so a round of one may fail, unless the last did or there is no
// other.
bool Collector::forgives_failure() const {
  return config_.groups == 1 && config_.last_round > 1 && !has_last_round_failed_;
}

std::vector<AnswerGroup> Collector::with_penalties(Rollout rollout) {
  round_.tally.add(rollout.tally());
  for (AnswerGroup& group : rollout.groups) {
    for (Trajectory& answer : group) {
      const int64_t limit = config_.rollout.most_tokens_after(answer.prompt_length);
      answer.length_penalty =
          config_.overlong_penalty * overlong_penalty(answer.spent_tokens(), limit, config_.overlong_buffer);
      if (answer.raw_reward) round_.unfiltered_reward.add(*answer.raw_reward);
    }
  }
  return std::move(rollout.groups);
}

std::vector<AnswerGroup> Collector::take_chunk() {
  const int64_t end = (round_.chunks_taken + 1) * config_.groups / std::min(config_.chunks, config_.groups);
  const int64_t count = round_.first_draw + end - round_.next_draw;
  const std::vector<Draw> draws = config_.in_order
                                      ? draws_of(round_.number, round_.next_draw, count)
                                      : draws_of(round_.number, round_.first_draw, config_.groups);
  round_.next_draw += count;
  return with_penalties(sampler_.take(draws, config_.rollout, round_.number - 1, count));
}

// Dynamic sampling. Which groups are trained is known only at the end, so the round is one chunk.
std::vector<AnswerGroup> Collector::take_unequal_groups() {
  std::vector<AnswerGroup> kept;
  std::vector<AnswerGroup> filtered;
  const auto missing = [&] { return config_.groups - std::ssize(kept); };
  const int64_t last_draw = round_.first_draw + (config_.dynamic_tries * config_.groups);
  while (missing() > 0 && round_.next_draw < last_draw) {
    // Draws that were started ahead stay with the sampler until they are needed, so none is sampled in vain.
    const int64_t count =
        config_.rounds_ahead > 0 ? std::min(missing(), last_draw - round_.next_draw) : config_.groups;
    std::vector<AnswerGroup> batch = with_penalties(
        sampler_.run(draws_of(round_.number, round_.next_draw, count), config_.rollout, round_.number - 1));
    if (round_.tally.all_failed() && !forgives_failure()) return {};
    for (AnswerGroup& group : batch) {
      if (missing() == 0) break;  // the prompts that are left open the next round
      ++round_.next_draw;
      (has_equal_rewards(group) ? filtered : kept).push_back(std::move(group));
    }
  }
  if (missing() == 0) return kept;
  warn("round {}: after {} --dynamic-sampling-tries, {} of its {} groups still have equal rewards",
       round_.number, config_.dynamic_tries, missing(), config_.groups);
  std::move(filtered.begin(), filtered.begin() + missing(), std::back_inserter(kept));
  return kept;
}

Json Collector::metrics_of(const std::vector<AnswerGroup>& groups) const {
  std::map<std::string, Mean> means;
  std::map<std::string, std::vector<double>> rewards;
  int64_t failures = 0;
  int64_t staleness = 0;
  for (const AnswerGroup& group : groups) {
    means["zero_std_ratio"].add(has_equal_rewards(group));
    for (const Trajectory& trajectory : group) {
      means["response_len"].add(trajectory.spent_tokens());
      means["truncated_ratio"].add(trajectory.truncated());
      means["scored_ratio"].add(trajectory.raw_reward.has_value());
      if (trajectory.raw_reward) means["raw_reward"].add(*trajectory.raw_reward);
      for (const auto* values : {&trajectory.rewards_by_name, &trajectory.reward_extras}) {
        for (const auto& [name, value] : *values) rewards[name].push_back(value);
      }
      for (const std::string& name : config_.rewards)
        means["reward_scored_ratio/" + name].add(trajectory.rewards_by_name.contains(name));
      failures += trajectory.raw_reward ? 0 : 1;
      staleness =
          std::max(staleness, round_.number - 1 - trajectory.oldest_version().value_or(round_.number));
    }
  }
  Json metrics{{"rollout/round", round_.number},
               {"rollout/reward_failures", failures},
               {"rollout/staleness_max", staleness}};
  for (const auto& [name, mean] : means) metrics["rollout/" + name] = mean.value();
  for (const auto& [name, values] : rewards) {
    metrics["rollout/reward/" + name] = mean_of(values);
    metrics["rollout/reward_std/" + name] = deviation_of(values);
  }
  metrics.update(episode_metrics(groups));
  metrics["rollout/no_answer_ratio"] = round_.tally.unanswered_share();
  metrics["rollout/comparison_timeouts"] = round_.tally.timeouts();
  if (config_.rewards.empty()) {
    for (const char* name :
         {"zero_std_ratio", "scored_ratio", "reward_failures", "no_answer_ratio", "comparison_timeouts"})
      metrics.erase(formatted("rollout/{}", name));
  }
  if (config_.dynamic_tries > 0) {
    metrics["rollout/filtered_groups"] = round_.next_draw - round_.first_draw - config_.groups;
    metrics["rollout/unfiltered_reward"] = round_.unfiltered_reward.value();
  }
  return metrics;
}

}  // namespace onefold
