#include "serve/service.h"

#include <algorithm>

#include "base/stop_signal.h"

namespace onefold {

Orders Service::exchange(const std::vector<EngineReport>& reports) {
  constexpr double kSecondsIdle = 0.1;
  Json outgoing = take_replies(reports);
  if (requested_stop() != 0 && !std::exchange(is_closing_, true)) outgoing.push_back({{"do", "close"}});
  if (!outgoing.empty()) endpoint_.send(std::exchange(outgoing, Json::array()));

  Orders orders;
  for (const Json& message : endpoint_.receive(are_all_idle(reports) ? kSecondsIdle : 0)) {
    if (!message.contains("request")) {
      orders.push_back({.kind = Order::Kind::kEnd});
    } else if (!message.contains("body")) {
      abort(message["request"], orders);
    } else if (Json refusal = refusal_of(message["request"], [&] { orders.push_back(accept(message)); });
               !refusal.is_null()) {
      outgoing.push_back(std::move(refusal));
    }
  }
  if (!outgoing.empty()) endpoint_.send(outgoing);
  return orders;
}

Json Service::take_replies(const std::vector<EngineReport>& reports) {
  std::set<int64_t> changed;
  // A request whose client has gone may have had a token on its way.
  const auto with_choice = [&](int64_t id, const auto& use) {
    const auto after = numbers_.upper_bound(id);
    if (after == numbers_.begin()) return;
    const auto& [first_id, number] = *std::prev(after);
    ApiReply& reply = pending_.at(number).reply;
    if (id - first_id >= reply.request().choices) return;
    use(reply, id - first_id);
    changed.insert(number);
  };
  for (const EngineReport& report : reports) {
    for (const DrawnToken& drawn : report.tokens)
      with_choice(drawn.request,
                  [&](ApiReply& reply, int64_t choice) { reply.add(choice, drawn.token, drawn.logprob); });
    for (const Trajectory& answer : report.finished)
      with_choice(answer.request, [&](ApiReply& reply, int64_t choice) { reply.finish(choice, answer); });
  }
  Json messages = Json::array();
  for (const int64_t number : changed) {
    ApiReply& reply = pending_.at(number).reply;
    if (Json message = reply.take_message(); !message.is_null()) messages.push_back(std::move(message));
    if (reply.is_whole()) forget(number);
  }
  return messages;
}

Order Service::accept(const Json& message) {
  const int64_t number = message["request"];
  ApiRequest request = ApiRequest::parse(message["body"], message["is_chat"], dialogue_);
  if (request.choices > config_.most_choices) refuse(R"("n" may be at most {})", config_.most_choices);
  if (!request.image_parts.empty() && !config_.sees_images)
    refuse("{} is an image, and this server reads only text", request.image_parts.front().where);
  Images images;
  int64_t image_tokens = 0;
  for (const ImageSource& part : std::exchange(request.image_parts, {})) {
    images.push_back(dialogue_.encoder().images().read(part, /*folder=*/std::nullopt));
    image_tokens += images.back().tokens();
    if (image_tokens > config_.longest_sequence) throw TextTooLong(image_tokens);
  }
  const TokenIds prompt = request.prompt_tokens(dialogue_, images);
  const int64_t room = config_.longest_sequence - std::ssize(prompt);
  if (room < request.max_tokens.value_or(1)) {
    throw ContextExceeded(formatted(
        "the maximum context length is {} tokens, and the request needs {} for its prompt and {} for its "
        "answer; shorten either, or start the server with a larger --max-model-len",
        config_.longest_sequence, prompt.size(), request.max_tokens.value_or(1)));
  }
  const Order order{.replica = replica_for(prompt),
                    .request = {.prompt = prompt,
                                .answers = request.choices,
                                .max_new_tokens = request.max_tokens.value_or(room),
                                .key = request.seed ? RandomKey(*request.seed)
                                                    : RandomKey(config_.seed) / "request" / number,
                                .rule = request.rule,
                                .id = next_id_,
                                .ignores_stop_tokens = request.ignores_stop_tokens,
                                .stop_strings = request.stop_strings(),
                                .streams = request.streams,
                                .shared_tokens = dialogue_.shared_length(prompt),
                                .images = images_in(prompt, images)}};
  loads_[order.replica] += request.choices;
  numbers_[next_id_] = number;
  next_id_ += request.choices;
  pending_.emplace(
      number, Pending{{number, std::move(request), plain_ids(prompt, images), dialogue_, config_.model_name},
                      order.request.id,
                      order.replica});
  return order;
}

// A conversation returns to the replica that has it cached, unless that one is clearly the busier.
int64_t Service::replica_for(const TokenIds& prompt) const {
  constexpr int64_t kMessagesOfAnOpening = 2;
  constexpr int64_t kSlack = 2;
  RandomKey opening;
  int64_t messages = 0;
  for (auto token = prompt.begin(); token != prompt.end() && messages < kMessagesOfAnOpening; ++token) {
    opening = opening / *token;
    messages += dialogue_.is_stop_token(*token) ? 1 : 0;
  }
  const auto usual = static_cast<int64_t>(opening.bits() % loads_.size());
  const auto idlest = std::ranges::min_element(loads_);
  return loads_[usual] <= *idlest + (*idlest / 4) + kSlack ? usual : idlest - loads_.begin();
}

void Service::abort(int64_t number, Orders& orders) {
  const auto found = pending_.find(number);
  if (found == pending_.end()) return;
  const auto& [reply, first_id, replica] = found->second;
  for (int64_t choice = 0; choice < reply.request().choices; ++choice)
    orders.push_back({Order::Kind::kAbort, replica, {.id = first_id + choice}});
  forget(number);
}

void Service::forget(int64_t number) {
  const Pending& pending = pending_.at(number);
  loads_[pending.replica] -= pending.reply.request().choices;
  numbers_.erase(pending.first_id);
  pending_.erase(number);
}

}  // namespace onefold
