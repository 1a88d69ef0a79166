#include "data/conversation.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "data/masks.h"

namespace onefold {
namespace {

// A list of passages has one on each line.
std::string passage_of(const Json& value, const std::string& key) {
  if (value.is_object() || (value.is_array() && std::ranges::any_of(value, &Json::is_array)))
    refuse("{} is neither text nor a list of passages; join it into text, or rename the key to leave it out",
           to_text(key));
  if (!value.is_array() || is_list_of_parts(value)) return text_of(value, to_text(key));
  std::vector<std::string> passages;
  for (const Json& passage : value) passages.push_back(text_of(passage, to_text(key)));
  return joined(passages, "\n");
}

std::optional<Conversation> exchange_of(Fields& row, Conversation conversation) {
  using Keys = std::pair<const char*, const char*>;
  constexpr std::array kPairs{Keys{"query", "response"}, Keys{"prompt", "completion"},
                              Keys{"prompt", "response"}, Keys{"question", "answer"},
                              Keys{"question", "response"}};
  for (const auto& [ask, reply] : kPairs) {
    if (!row.has(ask) || !row.has(reply)) continue;
    conversation.add_question(row, ask);
    // Assistant turns within a prompt are context.
    if (row.read(ask).is_array()) conversation.trained.assign(conversation.size(), false);
    conversation.add(row.read(reply), reply, "assistant");
    return conversation;
  }
  for (const auto& [ask, reply] : kPairs) {
    if (!has_key(row.row(), ask) || !has_key(row.row(), reply) || row.has("text")) continue;
    reject_row(R"("{}" is empty)", row.has(ask) ? reply : ask);
  }
  return std::nullopt;
}

}  // namespace

Conversation::Conversation(Fields& row) {
  if (const Json given = unwrapped(row.read("chat_template_kwargs"), R"("chat_template_kwargs")");
      !given.empty()) {
    if (!given.is_object()) reject_row(R"("chat_template_kwargs" is not an object)");
    template_variables = given;
  }
  if (const Json& thinks = row.read("enable_thinking"); !is_blank(thinks)) {
    if (!as_flag(thinks)) reject_row(R"("enable_thinking" is neither true nor false)");
    template_variables["enable_thinking"] = as_flag(thinks) == true;
  }
  if (Json tools = unwrapped(row.read("tools"), R"("tools")"); !tools.empty())
    template_variables["tools"] = tools;
  for (const char* key : {"system", "system_prompt"}) {
    if (size() == 0 && row.has(key) && !to_plain_text(row.read(key)).empty())
      add(row.read(key), key, "system");
  }
  if (row.has("messages") || row.has("conversations")) return;
  for (const Json& exchange : row.read("history")) {
    if (!exchange.is_array() || exchange.size() != 2)
      reject_row(R"("history" must be a list of [query, response] pairs)");
    add_text("user", text_of(exchange[0], "query in \"history\""));
    add_text("assistant", text_of(exchange[1], "response in \"history\""));
  }
}

void Conversation::add(const Json& value, const std::string& key, const std::string& role) {
  if (!value.is_array() || (!value.empty() && is_list_of_parts(value))) {
    is_of_texts |= size() == 0 && key == "prompt";
    add_text(role, text_of(value, '"' + key + '"'));
    return;
  }
  is_of_texts = false;
  if (value.empty()) reject_row(R"("{}" is empty)", key);
  for (size_t i = 0; i < value.size(); ++i) {
    const std::string where = formatted("{}[{}]", key, i);
    Message message = Message::read(value[i], where);
    std::ranges::move(message.image_parts, std::back_inserter(image_parts));
    // A system turn among the messages wins over the row's "system".
    if (message.value["role"] == "system" && size() == 1 && i == 0 && messages[0]["role"] == "system")
      keep_first(0);
    if (message.is_lone_call && i > 0 && is_assistant(size() - 1)) {
      if (message.is_trained != trained.back())
        refuse("{} is one turn with the message before it, but only one is masked; mask both or neither",
               where);
      for (const Json& call : message.value["tool_calls"]) messages.back()["tool_calls"].push_back(call);
    } else {
      trained.push_back(message.is_trained);
      messages.push_back(std::move(message.value));
    }
  }
}

void Conversation::add_text(const std::string& role, const std::string& text) {
  messages.push_back({{"role", role}, {"content", text}});
  trained.push_back(role == "assistant");
}

void Conversation::add_question(Fields& row, const std::string& key) {
  const Json& question = row.read(key);
  const bool is_instruction = key == "instruction";
  // A "prompt" is whole, and a context beside it is for a reward.
  if (!is_instruction && (!question.is_string() || (key != "question" && key != "query"))) {
    add(question, key, "user");
    return;
  }
  std::vector<std::string> parts{text_of(question, to_text(key))};
  if (is_instruction && row.has("input")) parts.push_back(text_of(row.read("input"), R"("input")"));
  if (row.has("context")) parts.push_back(passage_of(row.read("context"), "context"));
  std::erase(parts, "");
  add_text("user", joined(parts, "\n"));
}

void Conversation::add_default_system(const std::string& text) {
  if (text.empty() || messages[0]["role"] == "system") return;
  if (!images.empty() && text.find(kImageTag) != kNowhere)
    refuse("--system has {}, which would take the place of the row's image; reword it", kImageTag);
  messages.insert(messages.begin(), Json{{"role", "system"}, {"content", text}});
  trained.insert(trained.begin(), false);
}

void Conversation::keep_first(size_t turns) {
  messages.get_ref<Json::array_t&>().resize(turns);
  trained.resize(turns);
  if (!images.empty()) images.resize(std::min(std::ssize(images), count_image_tags(messages)));
}

int64_t count_image_tags(const Json& messages) {
  int64_t tags = 0;
  for (const Json& message : messages) {
    if (message["role"] == "assistant") continue;
    const auto& text = message["content"].get_ref<const std::string&>();
    for (size_t at = text.find(kImageTag); at != kNowhere; at = text.find(kImageTag, at + 1)) ++tags;
  }
  return tags;
}

Json with_image_parts(Json messages, int64_t images) {
  for (Json& message : messages) {
    if (images == 0 || message["role"] == "assistant") continue;
    std::string_view rest = message["content"].get_ref<const std::string&>();
    Json parts = Json::array();
    const auto add_text = [&](std::string_view text) {
      if (!text.empty()) parts.push_back({{"type", "text"}, {"text", text}});
    };
    for (size_t at = rest.find(kImageTag); at != kNowhere && images > 0;
         at = rest.find(kImageTag), --images) {
      add_text(rest.substr(0, at));
      parts.push_back({{"type", "image"}});
      rest.remove_prefix(at + kImageTag.size());
    }
    if (parts.empty()) continue;
    add_text(rest);
    message["content"] = std::move(parts);
  }
  return messages;
}

std::optional<Conversation> conversation_of(Fields& row) {
  const auto has = [&](const char* key) { return row.has(key); };
  if (std::ranges::none_of(std::array{"messages", "conversations", "instruction", "query", "prompt",
                                      "question", "completion", "response", "answer"},
                           has))
    return std::nullopt;
  Conversation conversation(row);
  for (const char* key : {"messages", "conversations"}) {
    if (!has(key)) continue;
    const Json& given = row.read(key);
    if (!given.is_array() && !is_wrapped_list(given)) reject_row(R"("{}" is not a list of messages)", key);
    conversation.add(unwrapped(given, formatted(R"("{}")", key)), key, "user");
    return conversation;
  }
  if (!has("instruction")) return exchange_of(row, std::move(conversation));
  const std::string reply = has("output") || !has_key(row.row(), "response") ? "output" : "response";
  if (!row.has(reply) && has_key(row.row(), reply)) reject_row(R"("{}" is empty)", reply);
  conversation.add_question(row, "instruction");
  conversation.add(row.read(reply), reply, "assistant");
  return conversation;
}

}  // namespace onefold
