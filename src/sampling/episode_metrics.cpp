#include "sampling/episode_metrics.h"

namespace onefold {

Json episode_metrics(const std::vector<AnswerGroup>& groups) {
  std::map<std::string, Mean> means;
  EpisodeFacts sum;
  int64_t failures = 0;
  for (const AnswerGroup& group : groups) {
    for (const Trajectory& trajectory : group) {
      if (!trajectory.is_episode()) return Json::object();
      const EpisodeFacts& facts = trajectory.episode;
      means["turns"].add(facts.turns);
      means["tool_calls"].add(facts.tool_calls);
      means["tool_errors"].add(facts.tool_errors);
      means["forks"].add(facts.forks);
      means["limit_ratio"].add(facts.limit != EpisodeFacts::Limit::kNone);
      sum.context_tokens += facts.context_tokens;
      sum.cached_tokens += facts.cached_tokens;
      failures += facts.has_failed ? 1 : 0;
    }
  }
  Json metrics = Json::object();
  if (means.empty()) return metrics;
  for (const auto& [name, mean] : means) metrics["rollout/" + name] = mean.value();
  metrics["rollout/cached_token_ratio"] = ratio(sum.cached_tokens, sum.context_tokens);
  metrics["rollout/episode_failures"] = failures;
  return metrics;
}

}  // namespace onefold
