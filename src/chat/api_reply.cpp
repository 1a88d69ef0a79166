#include "chat/api_reply.h"

#include <algorithm>
#include <ctime>

#include "base/random.h"

namespace onefold {
namespace {

Json error_message(int64_t number, const std::string& text, const Json& code) {
  const Json error{{"message", text}, {"type", "invalid_request_error"}, {"param", nullptr}, {"code", code}};
  return {{"request", number}, {"status", 400}, {"body", {{"error", error}}}};
}

// Null while the answer goes on.
Json name_of(std::optional<FinishReason> reason, bool has_calls) {
  if (!reason) return nullptr;
  if (reason == FinishReason::kLength) return "length";
  return has_calls ? "tool_calls" : "stop";
}

}  // namespace

Json refusal_of(int64_t number, const std::function<void()>& accept) {
  try {
    accept();
    return {};
  } catch (const ContextExceeded& error) {
    return error_message(number, error.what(), kContextExceeded);
  } catch (const TextTooLong& error) {
    return error_message(number, formatted("the prompt has over {} tokens; shorten it", error.least_tokens),
                         kContextExceeded);
  } catch (const Refusal& error) {
    return error_message(number, error.what(), nullptr);
  } catch (const Json::exception& error) {
    return error_message(number, "the request is malformed: " + reason_of(error), nullptr);
  }
}

ApiReply::ApiReply(int64_t number, ApiRequest request, TokenIds prompt, const Dialogue& dialogue,
                   const std::string& model)
    : number_(number), request_(std::move(request)), prompt_(std::move(prompt)), dialogue_(dialogue) {
  const bool is_chat = request_.reading.is_chat;
  const char* const chat_object = request_.streams ? "chat.completion.chunk" : "chat.completion";
  const std::time_t now = std::time(nullptr);
  head_ = {{"id", formatted("{}-{:016x}", is_chat ? "chatcmpl" : "cmpl", (RandomKey(now) / number).bits())},
           {"object", is_chat ? chat_object : "text_completion"},
           {"created", now},
           {"model", model}};
  while (std::ssize(choices_) < request_.choices) choices_.push_back({{dialogue, prompt_, request_.reading}});
}

void ApiReply::add(int64_t choice, TokenId token, float logprob) {
  Choice& own = choices_[choice];
  own.tokens.push_back(token);
  own.logprobs.push_back(logprob);
  if (request_.ignores_stop_tokens || !dialogue_.is_stop_token(token)) own.reader.add({&token, 1});
}

void ApiReply::finish(int64_t choice, const Trajectory& answer) {
  for (size_t i = choices_[choice].tokens.size(); i < answer.logprobs.size(); ++i)
    add(choice, answer.response()[i], answer.logprobs[i]);
  choices_[choice].finish_reason = answer.finish_reason;
  if (choice == 0) cached_tokens_ = answer.cached_tokens;
}

bool ApiReply::is_whole() const {
  return std::ranges::all_of(choices_, [](const Choice& choice) { return choice.finish_reason.has_value(); });
}

Turn ApiReply::turn(int64_t choice) const {
  Turn turn = choices_[choice].reader.read(choices_[choice].finish_reason.has_value());
  if (!request_.allows_parallel_calls && turn.calls.size() > 1) turn.calls.resize(1);
  return turn;
}

Json ApiReply::logprobs_of(const Choice& choice) const {
  Json all =
      request_.reading.is_chat
          ? Json{{"content", Json::array()}}
          : Json{{"tokens", Json::array()}, {"token_logprobs", Json::array()}, {"top_logprobs", nullptr}};
  for (size_t i = choice.sent_tokens; i < choice.tokens.size(); ++i) {
    std::string text(dialogue_.text_of(choice.tokens[i]));
    if (text.empty()) text = dialogue_.encoder().decode({&choice.tokens[i], 1}, /*keep_special_tokens=*/true);
    if (request_.reading.is_chat) {
      all["content"].push_back({{"token", text},
                                {"logprob", choice.logprobs[i]},
                                {"bytes", std::vector<uint8_t>(text.begin(), text.end())},
                                {"top_logprobs", Json::array()}});
    } else {
      all["tokens"].push_back(text);
      all["token_logprobs"].push_back(choice.logprobs[i]);
    }
  }
  return all;
}

// All of a choice that has not been sent. Without a stream, that is all of it.
Json ApiReply::take_news(int64_t index) {
  Choice& choice = choices_[index];
  const Turn now = turn(index);
  const std::string content = now.content.substr(std::exchange(choice.sent_content, now.content.size()));
  const std::string reasoning =
      now.reasoning.substr(std::exchange(choice.sent_reasoning, now.reasoning.size()));
  Json news{{"index", index}};
  if (request_.reading.is_chat) {
    Json& message = news[request_.streams ? "delta" : "message"] = Json::object();
    if (choice.sent_tokens == 0) message["role"] = "assistant";
    message["content"] = content.empty() && !now.calls.empty() ? Json() : Json(content);
    if (!reasoning.empty()) message["reasoning_content"] = reasoning;
    for (size_t i = 0; i < now.calls.size(); ++i) {
      const RandomKey id = RandomKey(number_) / index / static_cast<int64_t>(i) / std::ssize(prompt_);
      Json call{{"id", formatted("call_{:016x}", id.bits())},
                {"type", "function"},
                {"function", {{"name", now.calls[i].name}, {"arguments", now.calls[i].arguments}}}};
      if (request_.streams) call["index"] = i;
      message["tool_calls"].push_back(std::move(call));
    }
  } else {
    news["text"] = content;
    if (request_.with_token_ids && choice.sent_tokens == 0) news["prompt_token_ids"] = prompt_;
  }
  news["logprobs"] = request_.with_logprobs ? logprobs_of(choice) : Json();
  if (request_.with_token_ids)
    news["token_ids"] =
        TokenIds(choice.tokens.begin() + static_cast<int64_t>(choice.sent_tokens), choice.tokens.end());
  news["finish_reason"] = name_of(choice.finish_reason, /*has_calls=*/!now.calls.empty());
  choice.sent_tokens = choice.tokens.size();
  choice.has_ended = choice.finish_reason.has_value();
  return news;
}

Json ApiReply::usage() const {
  size_t sampled = 0;
  for (const Choice& choice : choices_) sampled += choice.tokens.size();
  return {{"prompt_tokens", prompt_.size()},
          {"completion_tokens", sampled},
          {"total_tokens", prompt_.size() + sampled},
          {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}}};
}

Json ApiReply::take_message() {
  if (!request_.streams && !is_whole()) return {};
  Json news = Json::array();
  for (int64_t index = 0; index < std::ssize(choices_); ++index) {
    const Choice& choice = choices_[index];
    if (choice.sent_tokens < choice.tokens.size() || (choice.finish_reason && !choice.has_ended))
      news.push_back(take_news(index));
  }
  if (news.empty()) return {};
  const auto with_head = [&](Json choices) {
    Json body = head_;
    body["choices"] = std::move(choices);
    if (!std::exchange(has_begun_, true) && request_.with_token_ids) body["prompt_token_ids"] = prompt_;
    return body;
  };
  if (!request_.streams) {
    Json body = with_head(std::move(news));
    body["usage"] = usage();
    return {{"request", number_}, {"status", 200}, {"body", std::move(body)}};
  }
  // Clients read only the first choice of a chunk.
  Json chunks = Json::array();
  for (const Json& choice : news) chunks.push_back(with_head(Json::array({choice})));
  if (is_whole() && request_.streams_usage) {
    chunks.push_back(with_head(Json::array()));
    chunks.back()["usage"] = usage();
  }
  return {{"request", number_}, {"chunks", std::move(chunks)}, {"is_last", is_whole()}};
}

}  // namespace onefold
