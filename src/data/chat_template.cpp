#include "data/chat_template.h"

#include <algorithm>

#include "base/error.h"

namespace onefold {
namespace {

std::string_view common_prefix(std::string_view left, std::string_view right) {
  return left.substr(0, std::ranges::mismatch(left, right).in1 - left.begin());
}

std::string_view after(std::string_view text, std::string_view needle) {
  const size_t at = text.find(needle);
  return at == kNowhere ? "" : text.substr(at + needle.size());
}

constexpr std::string_view kThink = "<think>";
constexpr std::string_view kEndOfThought = "</think>";

bool holds(std::string_view text, std::string_view part) { return text.find(trimmed(part)) != kNowhere; }

// What follows the generation prompt in a turn that reasons. Empty where the model is not asked to.
std::string reasoned_turn(const Json& message, std::string_view generation_prompt) {
  const std::string content = message["content"];
  const size_t end = content.find(kEndOfThought);
  if (!trimmed(generation_prompt).ends_with(kThink))
    return end == kNowhere || holds(generation_prompt, kEndOfThought) ? "" : content;
  const std::string reasoning = reasoning_of(message);
  return end == kNowhere ? formatted("{}\n{}\n\n{}", trimmed(reasoning), kEndOfThought, content)
                         : reasoning.substr(reasoning.find(trimmed(reasoning))) + content.substr(end);
}

}  // namespace

std::string reasoning_of(const Json& message) {
  if (const Json& given = member(message, "reasoning_content"); given.is_string()) return given;
  const std::string content = message["content"];
  const size_t end = content.find(kEndOfThought);
  return end == kNowhere ? "" : replaced(content.substr(0, end), kThink, "");
}

void break_markers(Json& value, const std::vector<std::string>& markers) {
  if (value.is_structured()) {
    for (const auto& item : value.items()) {
      if (item.key() != "role") break_markers(item.value(), markers);
    }
  } else if (value.is_string()) {
    for (const std::string& marker : markers) {
      const std::string core(trimmed(marker));
      if (value.get_ref<const std::string&>().find(core) == kNowhere) continue;
      size_t second_character = 1;
      while (second_character < core.size() && is_continuation_byte(core[second_character]))
        ++second_character;
      value = replaced(value.get<std::string>(), core, std::string(core).insert(second_character, kBreak));
    }
  }
}

size_t end_of_first(std::string_view text, const std::vector<std::string>& markers) {
  size_t end = kNowhere;
  for (const std::string& marker : markers) {
    const size_t at = text.substr(0, end).find(marker);
    if (at != kNowhere) end = at + marker.size();
  }
  return end;
}

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, Json variables, const TokenIds& end_tokens)
    : tokenizer_(tokenizer),
      variables_(std::move(variables)),
      special_tokens_(tokenizer.special_tokens()),
      markers_(learn_markers(Json::object())) {
  for (const auto& [text, id] : special_tokens_) {
    if (std::ranges::find(end_tokens, id) != end_tokens.end()) other_ends_.push_back(text);
    if (markers_.end.ends_with(text)) turn_end_token_ = id;
  }
}

std::string ChatTemplate::render_text(const Json& messages, const Json& row_variables,
                                      bool add_generation_prompt, int64_t images) const {
  Json variables = variables_;
  variables.update(row_variables);
  variables["messages"] = with_image_parts(messages, images);
  variables["add_generation_prompt"] = add_generation_prompt;
  try {
    return tokenizer_.render(variables);
  } catch (const BadRow&) {
    // A template may want a call's arguments as text. No edit of the row helps then: such text is parsed.
    const Json as_given = variables;
    for (Json& message : variables["messages"]) {
      if (!message.contains("tool_calls")) continue;
      for (Json& call : message["tool_calls"]) call["function"]["arguments"] = "{}";
    }
    if (variables == as_given) throw;
    tokenizer_.render(variables);  // rejects the row, if something else is wrong with it
    refuse(
        "the chat template takes a tool call's arguments only as text, as DeepSeek's does, and that is not "
        "supported; write the calls into the turns' text");
  }
}

ChatTemplate::Markers ChatTemplate::learn_markers(const Json& row_variables) const {
  const auto turn = [](const char* role, const char* text) {
    return Json{{"role", role}, {"content", text}};
  };
  const Json question = Json::array({turn("user", "PROBE_1")});
  const Json dialogue{question[0], turn("assistant", "PROBE_2"), turn("user", "PROBE_3"),
                      turn("assistant", "PROBE_4")};
  const std::string unprompted(after(render_text(question, row_variables, false), "PROBE_1"));
  const std::string prompted(after(render_text(question, row_variables, true), "PROBE_1"));
  const std::string whole = render_text(dialogue, row_variables, false);

  const std::string_view between = after(std::string_view(whole).substr(0, whole.find("PROBE_2")), "PROBE_1");
  const std::string_view opening = common_prefix(between, prompted);
  // Some templates have no generation prompt, and the end of the user's turn is all that opens the
  // assistant's.
  size_t user_end = common_prefix(opening, unprompted).size();
  if (trimmed(opening.substr(user_end)).empty()) user_end = 0;

  const std::string_view closing = after(whole, "PROBE_4");
  Markers markers{std::string(opening.substr(user_end)), prompted.substr(user_end),
                  std::string(trimmed(closing.substr(0, end_of_first(closing, names_in(special_tokens_)))))};
  if (!markers.end.empty()) return markers;
  markers.end = role_after(dialogue, row_variables);
  markers.is_next_role = true;
  markers.end_of_calls = role_after({dialogue[0], dialogue[1], turn("tool", "PROBE_3")}, row_variables);
  markers.system_role = role_after({dialogue[0], dialogue[1], turn("system", "PROBE_3")}, row_variables);
  return markers;
}

std::string ChatTemplate::role_after(const Json& messages, const Json& row_variables) const {
  try {
    const std::string whole = render_text(messages, row_variables, false);
    for (const auto& [text, id] : special_tokens_) {
      if (after(whole, "PROBE_2").starts_with(text)) return text;
    }
    return "";
  } catch (const BadRow&) {
    return "";  // it knows no such role
  }
}

std::set<TokenId> ChatTemplate::turn_end_tokens() const {
  std::set<TokenId> tokens;
  if (turn_end_token_) tokens.insert(*turn_end_token_);
  if (!markers_.end_of_calls.empty()) tokens.insert(special_tokens_.at(markers_.end_of_calls));
  return tokens;
}

// Mistral's templates print the system message only into a prompt, and DeepSeek's never print reasoning.
std::string ChatTemplate::render_whole(const Json& messages, const Json& row_variables,
                                       const Markers& markers, int64_t images) const {
  std::string whole = render_text(messages, row_variables, false, images);
  if (messages.size() < 2 || messages.back()["role"] != "assistant") return whole;
  const Json& last = messages.back();
  const bool calls_tools = !member(last, "tool_calls").empty();
  if (markers.is_next_role)
    whole += calls_tools && !markers.end_of_calls.empty() ? markers.end_of_calls : markers.end;
  const size_t header = whole.rfind(markers.header);
  if (header == kNowhere) return whole;
  const auto prompt = [&] {
    return render_text(Json(messages.begin(), messages.end() - 1), row_variables, true, images);
  };

  if (!calls_tools && !holds(whole.substr(header), reasoning_of(last))) {
    const std::string turn = reasoned_turn(last, markers.generation_prompt);
    if (!turn.empty()) return prompt() + turn + markers.end;
  }
  const std::string system = messages[0]["role"] == "system" ? messages[0]["content"] : "";
  if (holds(whole, system)) return whole;
  const std::string asked = prompt();
  return holds(asked, system) ? asked.substr(0, asked.rfind(markers.header)) + whole.substr(header) : whole;
}

RenderedChat ChatTemplate::render(const Conversation& conversation, bool as_prompted) const {
  const Json& row_variables = conversation.template_variables;
  const bool has_own_settings = row_variables.size() > row_variables.count("tools");
  const Markers markers = has_own_settings ? learn_markers(row_variables) : markers_;
  if (trimmed(markers.header).empty() || markers.end.empty()) {
    refuse(
        "the chat template does not mark where an assistant turn starts and ends; fix the template, or pass "
        "--apply-chat-template false");
  }
  std::vector<std::string> ends = other_ends_;
  ends.push_back(markers.end);
  if (!markers.end_of_calls.empty()) ends.push_back(markers.end_of_calls);
  if (!markers.system_role.empty()) ends.push_back(markers.system_role);
  Json inputs{conversation.messages, row_variables};
  break_markers(inputs, ends);
  break_markers(inputs, {markers.header});
  const std::string marked =
      as_prompted ? render_whole(inputs[0], inputs[1], markers, std::ssize(conversation.images))
                  : render_text(inputs[0], inputs[1], false);

  RenderedChat chat;
  std::string_view rest = marked;
  const auto take = [&](size_t count) {
    chat.text += replaced(rest.substr(0, count), kBreak, "");
    rest.remove_prefix(std::min(count, rest.size()));
    return chat.text.size();
  };
  for (size_t at = rest.find(markers.header); at != kNowhere; at = rest.find(markers.header)) {
    take(at);
    const size_t begin = take(
        (rest.starts_with(markers.generation_prompt) ? markers.generation_prompt : markers.header).size());
    const std::string_view turn = rest.substr(0, end_of_first(rest, ends));
    if (end_of_first(turn, ends) == kNowhere) continue;
    const size_t unsaid = turn.ends_with(markers.system_role) ? markers.system_role.size() : 0;
    chat.assistant_spans.push_back({begin, take(turn.size() - unsaid)});
  }
  take(kNowhere);

  int64_t turns = 0;
  for (size_t i = 0; i < conversation.size(); ++i) turns += conversation.is_assistant(i) ? 1 : 0;
  if (std::ssize(chat.assistant_spans) != turns) {
    reject_row("the chat template prints {} for the row's {}",
               counted(std::ssize(chat.assistant_spans), "assistant turn"), turns);
  }
  return chat;
}

std::string ChatTemplate::render_prompt(const Conversation& conversation) const {
  return render_text(conversation.messages, conversation.template_variables, true,
                     std::ssize(conversation.images));
}

}  // namespace onefold
