#include "sampling/multi_turn_episode.h"

#include <algorithm>

namespace onefold {

void MultiTurnEpisode::tell(const char* action, Json message) {
  const auto seed = static_cast<uint32_t>((start().draw.key / "environment" / start().sample).bits32());
  message.update({{"episode", start().id}, {"do", action}, {"seed", seed}});
  outbox().messages.push_back(std::move(message));
}

GroupRequest* MultiTurnEpisode::ask_for_turn(const std::optional<Place>& from, const TokenIds& more) {
  const RolloutConfig& config = start().config;
  TokenIds context;
  if (from) std::ranges::copy(transcript_.tokens_to(*from), std::back_inserter(context));
  context.insert(context.end(), more.begin(), more.end());
  const int64_t length = std::ssize(context);
  const int64_t prompt = from ? transcript_.prompt_length(*from) : length;
  // A fork's past has been paid for on another branch.
  asked_observation_ = from && transcript_.is_last(*from) ? std::ssize(more) : 0;
  const int64_t room = std::min({prompt + config.most_tokens_after(prompt) - length,
                                 config.longest_sequence(std::ssize(start().draw.prompt->tokens)) - length,
                                 config.max_new_tokens - facts_.tokens - asked_observation_});
  const bool is_first = facts_.turns == 0;
  if (is_first && length > longest_opening()) refused_opening_ = length;
  if (facts_.turns >= rules().max_turns || room < 1 || (is_first && length > longest_opening())) {
    facts_.limit = facts_.turns >= rules().max_turns ? Limit::kTurns : Limit::kTokens;
    return nullptr;
  }
  asked_from_ = from;
  allowed_tokens_ = std::min(room, rules().max_turn_tokens.value_or(room));
  GroupRequest& request = ask(std::move(context), allowed_tokens_);
  if (!from) request.shared_tokens = dialogue().shared_length(request.prompt);
  // Noise is keyed by position, and an agent that asks again wants another answer.
  if (!is_first) request.key = request.key / "turn" / facts_.turns;
  return &request;
}

std::span<const TokenId> MultiTurnEpisode::without_end(const Trajectory& turn) const {
  return turn.response().first(turn.response().size() -
                               (dialogue().is_stop_token(turn.tokens.back()) ? 1 : 0));
}

MultiTurnEpisode::Place MultiTurnEpisode::record(const Trajectory& turn, const Json& messages) {
  const Place place = transcript_.add(asked_from_, turn);
  last_branch_ = place.branch;
  if (place.branch == std::ssize(stories_)) {
    stories_.push_back({.prompt_messages = asked_from_ ? stories_[asked_from_->branch].prompt_messages
                                                       : std::ssize(messages) - 1});
  }

  stories_[place.branch].messages = messages;
  stories_[place.branch].last_turn =
      dialogue().encoder().decode(without_end(turn), /*keep_special_tokens=*/false);

  ++facts_.turns;
  facts_.context_tokens += turn.prompt_length;
  facts_.cached_tokens += turn.cached_tokens;
  facts_.tokens += asked_observation_ + turn.response_length();
  // An agent that asks for fewer tokens has hit no limit of ours.
  const bool is_cut_off = turn.truncated() && turn.response_length() == allowed_tokens_;
  facts_.limit = is_cut_off ? Limit::kTokens : Limit::kNone;
  transcript_.branches()[place.branch].finish_reason =
      is_cut_off ? FinishReason::kLength : FinishReason::kStop;
  return place;
}

Json MultiTurnEpisode::record_of(const Trajectory& branch, const Story& story) const {
  const Encoder& encoder = dialogue().encoder();
  Json spans = Json::array();
  for (auto from = branch.loss_mask.begin(); from != branch.loss_mask.end();) {
    const auto to = std::find(from, branch.loss_mask.end(), 1 - *from);
    const auto tokens = std::span(branch.tokens).subspan(from - branch.loss_mask.begin(), to - from);
    spans.push_back(
        {{"text", encoder.decode(tokens, /*keep_special_tokens=*/true)}, {"trained", *from == 1}});
    from = to;
  }
  return {{"messages", story.messages},
          {"prompt_messages", story.prompt_messages},
          {"transcript", encoder.decode(branch.response(), /*keep_special_tokens=*/false)},
          {"spans", std::move(spans)}};
}

void MultiTurnEpisode::end(const Json& outcome) {
  std::vector<Trajectory>& branches = transcript_.branches();
  facts_.forks = std::max<int64_t>(0, std::ssize(branches) - 1);
  auto failure = member_or<std::string>(outcome, "failure", "");
  if (branches.empty()) {
    if (refused_opening_ > 0) {
      failure = formatted(
          "its prompt has {} tokens, and at most {} were planned for; raise --rollout-max-prompt-len",
          refused_opening_, longest_opening());
    }
    if (failure.empty()) failure = "the agent ended without asking the model anything";
    const Prompt& prompt = *start().draw.prompt;
    branches.push_back({.prompt_length = std::ssize(prompt.tokens),
                        .tokens = prompt.tokens,
                        .loss_mask = std::vector<uint8_t>(prompt.tokens.size(), 0),
                        .finish_reason = FinishReason::kStop});
    stories_.push_back({prompt.messages, std::ssize(prompt.messages)});
  }
  facts_.has_failed = !failure.empty();
  if (facts_.limit == Limit::kTokens && !facts_.has_failed)
    branches[last_branch_].finish_reason = FinishReason::kLength;

  for (size_t i = 0; i < branches.size(); ++i) {
    Trajectory& branch = branches[i];
    branch.prompt_index = start().draw.prompt->index;
    branch.group = start().draw.group;
    branch.sample = start().sample;
    branch.episode = facts_;
    branch.response_text = stories_[i].last_turn;
    branch.record = record_of(branch, stories_[i]);
  }
  Trajectory& result = outbox().result.emplace(std::move(branches[last_branch_]));
  branches.erase(branches.begin() + last_branch_);
  result.branches = std::move(branches);
  if (facts_.has_failed) result.record["failure"] = failure;
  if (member(outcome, "reward").is_number()) result.record["episode_reward"] = outcome["reward"];
  if (member(outcome, "environment").is_string()) result.record[kPickledEnvironment] = outcome["environment"];
}

}  // namespace onefold
