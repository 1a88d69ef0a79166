#include "sampling/tool_episode.h"

#include "base/error.h"
#include "chat/turn_reader.h"

namespace onefold {

ToolEpisode::ToolEpisode(const Start& start)
    : MultiTurnEpisode(start),
      messages_(start.draw.prompt->messages),
      variables_(start.draw.prompt->template_variables) {
  if (rules().kind == EpisodeKind::kTools) {
    variables_["tools"] = start.setup.environment->describe()["tools"];
    go_on(start.draw.prompt->tokens);
  } else {
    call("reset", Awaited::kReset, {{"row", start.draw.prompt->row}, {"messages", messages_}});
  }
}

void ToolEpisode::call(const char* action, Awaited awaited, Json message) {
  tell(action, std::move(message));
  awaited_ = awaited;
}

void ToolEpisode::begin(const Json& reset) {
  messages_ = reset["messages"];
  if (!member(reset, "tools").empty()) variables_["tools"] = reset["tools"];
  go_on(dialogue().opening(messages_, variables_, start().draw.prompt->images));
}

void ToolEpisode::go_on(const TokenIds& tokens) {
  awaited_ = Awaited::kTurn;
  if (ask_for_turn(place_, tokens) == nullptr) close();
}

void ToolEpisode::on_turn(Trajectory turn) {
  // A gym reads the turn as it was written.
  const bool is_gym = rules().kind == EpisodeKind::kGym;
  TurnReader reader(dialogue(), turn.prompt(), {.is_chat = !is_gym, .tools = member(variables_, "tools")});
  reader.add(without_end(turn));
  const Turn said = reader.read(/*is_whole=*/true);
  messages_.push_back(said.message());
  place_ = record(turn, messages_);

  if (is_gym) {
    call("step", Awaited::kStep, {{"messages", messages_}});
  } else if (said.calls.empty() || facts().turns == rules().max_turns) {
    if (!said.calls.empty()) facts().limit = Limit::kTurns;
    close();
  } else {
    Json calls = Json::array();
    for (const auto& [name, arguments] : said.calls)
      calls.push_back({{"name", name}, {"arguments", arguments}});
    facts().tool_calls += std::ssize(calls);
    call("call", Awaited::kResults, {{"calls", std::move(calls)}});
  }
}

void ToolEpisode::observe(Json observations) {
  const Json last = messages_.back();
  for (Json& observation : observations) {
    observation["content"] = dialogue().shortened(observation["content"], rules().max_observation_tokens);
    messages_.push_back(observation);
    observation = dialogue().quoted(observation);
  }
  const TokenId last_token = transcript().tokens_to(place_.value_or(Place())).back();
  go_on(dialogue().between_turns(last, last_token, observations, variables_));
}

void ToolEpisode::on_message(const Json& message) {
  if (message.contains("failure") || awaited_ == Awaited::kClose) {
    end(failure_.empty() ? message : Json{{"failure", failure_}});
    return;
  }
  try {
    if (awaited_ == Awaited::kReset) {
      begin(message);
    } else if (awaited_ == Awaited::kResults) {
      facts().tool_errors += message["errors"].get<int64_t>();
      observe(message["messages"]);
    } else if (message["is_done"]) {
      close();
    } else {
      observe(message["messages"]);
    }
  } catch (const BadRow& error) {
    failure_ = error.what();
    close();
  } catch (const TextTooLong&) {
    facts().limit = Limit::kTokens;
    if (!place_) failure_ = "its prompt is too long; raise --rollout-max-prompt-len";
    close();
  }
}

void ToolEpisode::close() {
  if (rules().kind == EpisodeKind::kTools) {
    end({{"failure", failure_}});
  } else {
    call("close", Awaited::kClose);
  }
}

}  // namespace onefold
