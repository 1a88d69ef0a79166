#include "sampling/sample_line.h"

#include <array>

namespace onefold {
namespace {

// One value for each token of the response, from one for each that was sampled. The others get 0 or, if they
// `take_next`, that of the next sampled token.
template <typename T>
std::vector<T> by_token(const Trajectory& branch, const std::vector<T>& sampled, bool take_next = false) {
  std::vector<T> all;
  auto next = sampled.begin();
  for (const uint8_t is_sampled : std::span(branch.loss_mask).subspan(branch.prompt_length)) {
    all.push_back(is_sampled != 0 || take_next ? *next : 0);
    next += is_sampled;
  }
  return all;
}

Json line_of(const Trajectory& branch, const Trajectory& whole, const Prompt& prompt) {
  Json line{{"prompt_index", branch.prompt_index},
            {"group", branch.group},
            {"prompt", prompt.content},
            {"response", branch.response_text},
            {"label", prompt.label},
            {"finish_reason", branch.truncated() ? "length" : "stop"},
            {"reward", or_null(whole.shaped_reward())},
            {"rewards", whole.rewards_by_name},
            {"prompt_ids", plain_ids(branch.prompt(), branch.images)},
            {"response_ids", plain_ids(branch.response(), branch.images)},
            {"logprobs", by_token(branch, branch.logprobs)}};
  for (const Image& image : branch.images)
    line["images"].push_back(image.path.empty() ? formatted("embedded image {:016x}", image.digest)
                                                : image.path);
  if (!whole.reward_extras.empty()) line["reward_extras"] = whole.reward_extras;
  if (!branch.cutoffs.empty()) line["cutoffs"] = by_token(branch, branch.cutoffs);
  if (!branch.is_episode()) return line;

  const EpisodeFacts& facts = branch.episode;
  const std::array<Json, 3> limits{nullptr, "turns", "tokens"};
  line.update(
      {{"episode", facts.number},
       {"turns", facts.turns},
       {"tool_calls", facts.tool_calls},
       {"tool_errors", facts.tool_errors},
       {"limit", limits.at(static_cast<size_t>(facts.limit))},
       {"loss_mask", std::vector(branch.loss_mask.begin() + branch.prompt_length, branch.loss_mask.end())}});
  line.update(branch.record);
  return line;
}

}  // namespace

Json sample_line(const Trajectory& trajectory, const Prompt& prompt) {
  return line_of(trajectory, trajectory, prompt);
}

Json evaluation_line(const std::string& set, const Trajectory& trajectory, const Prompt& prompt) {
  Json line{{"set", set}};
  line.update(sample_line(trajectory, prompt));
  for (const char* key : {"prompt_ids", "logprobs", "cutoffs", "loss_mask"}) line.erase(key);
  line["row"] = prompt.row;
  return line;
}

std::vector<Json> saved_lines(const Trajectory& trajectory, const Prompt& prompt, bool is_of_a_run) {
  std::vector<Json> lines;
  trajectory.for_each_branch([&](const Trajectory& branch) {
    Json& line = lines.emplace_back(line_of(branch, trajectory, prompt));
    if (!is_of_a_run) return;
    line["row"] = prompt.row;
    line.update({{"advantage", trajectory.advantage},
                 {"versions", by_token(branch, branch.versions, /*take_next=*/true)}});
  });
  return lines;
}

}  // namespace onefold
