#include "sampling/agent_episode.h"

#include <algorithm>

namespace onefold {
namespace {

// Agents drop a turn's reasoning and its calls' ids, trim its text, and write its arguments in their own way.
std::string essence_of(const Json& message) {
  nlohmann::json calls = nlohmann::json::array();
  for (const Json& call : member(message, "tool_calls"))
    calls.push_back(
        {nlohmann::json(call["function"]["name"]), nlohmann::json(call["function"]["arguments"])});
  return to_text({message["role"], trimmed(message["content"].get_ref<const std::string&>()), calls.dump()});
}

std::vector<std::string> history_of(const Json& variables, const Json& messages) {
  std::vector<std::string> history{to_text(variables)};
  std::ranges::transform(messages, std::back_inserter(history), essence_of);
  return history;
}

}  // namespace

AgentEpisode::AgentEpisode(const Start& start) : MultiTurnEpisode(start) {
  tell("run", {{"row", start.draw.prompt->row}, {"messages", start.draw.prompt->messages}});
}

void AgentEpisode::on_message(const Json& message) {
  if (!message.contains("request")) {
    Json outcome = message;
    // An agent may well exit with an error when it is refused a turn.
    const bool can_be_scored = !rules().needs_own_reward || member(message, "reward").is_number();
    if (was_refused_ && can_be_scored && member(message, "has_exited") == true) outcome.erase("failure");
    end(outcome);
  } else if (message.contains("body")) {
    // A client that has timed out asks again, and gets the turn that is under way.
    if (is_abandoned_ && requests_.front()["body"] == message["body"]) {
      requests_.front() = message;
      is_abandoned_ = false;
      return;
    }
    requests_.push_back(message);
    accept_next();
  } else if (reply_ && requests_.front()["request"] == message["request"]) {
    is_abandoned_ = true;
  } else {
    std::erase_if(requests_, [&](const Json& waiting) { return waiting["request"] == message["request"]; });
  }
}

void AgentEpisode::accept_next() {
  while (!reply_ && !requests_.empty()) {
    const Json& next = requests_.front();
    Json refusal = refusal_of(next["request"], [&] { accept(next["request"], next["body"]); });
    if (refusal.is_null()) return;
    if (refusal["body"]["error"]["code"] == kContextExceeded) {
      was_refused_ = true;
      if (facts().limit == Limit::kNone) facts().limit = Limit::kTokens;
    }
    outbox().messages.push_back(std::move(refusal));
    requests_.pop_front();
  }
}

const AgentEpisode::Node* AgentEpisode::longest_match(const std::vector<std::string>& history) const {
  const Node* best = nullptr;
  for (const Node& node : nodes_) {
    const bool leads_to_it = std::ranges::mismatch(node.history, history).in1 == node.history.end();
    if (leads_to_it && (best == nullptr || node.history.size() >= best->history.size())) best = &node;
  }
  return best;
}

// The job's own temperature and seed apply, since the trainer must know how a token was drawn.
void AgentEpisode::accept(int64_t number, const std::string& body) {
  ApiRequest request = ApiRequest::parse(body, /*is_chat=*/true, dialogue());
  if (request.choices > 1) refuse(R"("n" must be 1 in an episode; ask once for each answer)");
  if (!request.image_parts.empty())
    refuse("an agent cannot bring images; keep the {} tags of its prompt, which stand for the row's",
           kImageTag);
  const Json& messages = request.prompt;
  const Node* const node = longest_match(history_of(request.variables, messages));
  GroupRequest* turn = nullptr;
  if (node == nullptr) {
    // Once the model has seen them, an agent may well ask it something else.
    const bool is_aside = !nodes_.empty() && count_image_tags(messages) == 0;
    turn = ask_for_turn(std::nullopt,
                        request.prompt_tokens(dialogue(), is_aside ? Images() : start().draw.prompt->images));
  } else {
    const auto news = messages.begin() + std::ssize(node->history) - 1;
    turn = ask_for_turn(node->place,
                        dialogue().between_turns(*std::prev(news), transcript().tokens_to(node->place).back(),
                                                 Json(news, messages.end()), request.variables));
  }
  if (turn == nullptr) {
    throw ContextExceeded(facts().limit == Limit::kTurns
                              ? "the episode has had its --max-turns; end it"
                              : "the episode has reached its maximum context length; end it");
  }
  turn->max_new_tokens = std::min(turn->max_new_tokens, request.max_tokens.value_or(turn->max_new_tokens));
  turn->stop_strings = request.stop_strings();
  turn->ignores_stop_tokens = request.ignores_stop_tokens;
  reply_.emplace(number, std::move(request), plain_ids(turn->prompt, turn->images), dialogue(),
                 start().setup.model_name);
}

void AgentEpisode::on_turn(Trajectory turn) {
  if (reply_ && !std::exchange(is_abandoned_, false)) {
    auto& reply = *reply_;
    reply.finish(0, turn);
    const Turn said = reply.turn(0);
    Json messages = reply.request().prompt;
    messages.push_back(said.message());
    nodes_.push_back({history_of(reply.request().variables, messages), record(turn, messages)});
    facts().tool_calls += std::ssize(said.calls);
    outbox().messages.push_back(reply.take_message());
    outbox().messages.back()["request"] = requests_.front()["request"];
    was_refused_ = false;
  }
  reply_.reset();
  requests_.pop_front();
  accept_next();
}

}  // namespace onefold
