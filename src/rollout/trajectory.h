#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>

#include "base/json.h"
#include "data/image.h"

namespace onefold {

enum class FinishReason : uint8_t { kStop, kLength, kStopString };

// What happened in an episode of tools, an environment or an agent.
struct EpisodeFacts {
  enum class Limit : uint8_t { kNone, kTurns, kTokens };

  int64_t number = -1;  // none for a single answer
  int64_t turns = 0;
  int64_t tokens = 0;  // of its turns and observations, on all branches
  int64_t tool_calls = 0;
  int64_t tool_errors = 0;
  int64_t forks = 0;
  // Over all turns: the tokens that they went on from, and those of them that needed no computing.
  int64_t context_tokens = 0;
  int64_t cached_tokens = 0;
  Limit limit = Limit::kNone;  // that ended it
  bool has_failed = false;
};

// One sampled answer or episode: all that passes from rollout to training. Its text is never tokenised again.
struct Trajectory {
  std::span<const TokenId> prompt() const { return std::span(tokens).first(prompt_length); }
  std::span<const TokenId> response() const { return std::span(tokens).subspan(prompt_length); }
  int64_t response_length() const { return std::ssize(tokens) + omitted_tokens - prompt_length; }
  bool truncated() const { return finish_reason == FinishReason::kLength; }
  bool is_episode() const { return episode.number >= 0; }
  // What counts towards the limit on a response.
  int64_t spent_tokens() const { return is_episode() ? episode.tokens : response_length(); }
  void for_each_branch(const auto& visit) const {
    for (const Trajectory& branch : branches) visit(branch);
    visit(*this);
  }
  // None if it failed before its first turn.
  std::optional<int64_t> oldest_version() const {
    std::optional<int64_t> oldest = versions.empty() ? std::nullopt : std::optional(versions.front());
    for (const Trajectory& branch : branches)
      oldest = std::min(oldest, std::optional(branch.versions.front()));
    return oldest;
  }
  // With the length penalty. None where a reward function failed.
  std::optional<double> shaped_reward() const {
    return raw_reward ? std::optional(*raw_reward + length_penalty) : std::nullopt;
  }

  static auto fields(auto& self) {
    return std::tie(self.prompt_index, self.group, self.sample, self.prompt_length, self.tokens,
                    self.loss_mask, self.routes, self.logprobs, self.cutoffs, self.versions,
                    self.finish_reason, self.response_text, self.raw_reward, self.rewards_by_name,
                    self.length_penalty, self.advantage, self.omitted_tokens, self.request,
                    self.cached_tokens, self.episode, self.record, self.branches, self.images,
                    self.reward_extras);
  }

  // With nothing that grows with its length, and of its versions only the oldest.
  Trajectory outline() const {
    const std::optional<int64_t> oldest = oldest_version();
    return {.prompt_index = prompt_index,
            .group = group,
            .sample = sample,
            .prompt_length = prompt_length,
            .versions = oldest ? Shape{*oldest} : Shape(),
            .finish_reason = finish_reason,
            .raw_reward = raw_reward,
            .rewards_by_name = rewards_by_name,
            .reward_extras = reward_extras,
            .length_penalty = length_penalty,
            .advantage = advantage,
            .omitted_tokens = std::ssize(tokens),
            .episode = episode};
  }

  int64_t prompt_index = 0;  // its row in the data
  int64_t group = 0;         // shared by the answers to one draw of a prompt
  int64_t sample = 0;        // within the group
  int64_t prompt_length = 0;
  TokenIds tokens;                 // the prompt, then the response
  std::vector<uint8_t> loss_mask;  // a flag per token: whether it was sampled, and is trained here
  std::vector<uint16_t> routes;    // if recorded, the experts that each token but the last chose
  // One per sampled token.
  std::vector<float> logprobs;
  std::vector<float> cutoffs;  // none without top-p or top-k
  std::vector<int64_t> versions;
  FinishReason finish_reason = FinishReason::kLength;

  // Filled in after sampling.
  std::string response_text;
  std::optional<double> raw_reward;  // none where a reward function failed
  std::map<std::string, double> rewards_by_name;
  std::map<std::string, double> reward_extras;  // by FUNCTION/KEY
  double length_penalty = 0;
  double advantage = 0;

  int64_t omitted_tokens = 0;  // in an outline

  // From the engine.
  int64_t request = 0;
  int64_t cached_tokens = 0;  // of the prompt, which another sequence had computed

  EpisodeFacts episode;
  Json record;  // an episode's "messages", and what else its saved line and its rewards are told
  // Where its history forked. This is the branch of its last turn.
  std::vector<Trajectory> branches;
  Images images;  // of its prompt; none on the way back from an engine
};

// The answers to one draw of a prompt.
using AnswerGroup = std::vector<Trajectory>;

}  // namespace onefold
