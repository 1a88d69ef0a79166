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

}  // namespace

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
                                      bool add_generation_prompt) const {
  Json variables = variables_;
  variables.update(row_variables);
  variables["messages"] = messages;
  variables["add_generation_prompt"] = add_generation_prompt;
  return tokenizer_.render(variables);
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
  return {std::string(opening.substr(user_end)), prompted.substr(user_end),
          std::string(trimmed(closing.substr(0, end_of_first(closing, names_in(special_tokens_)))))};
}

RenderedChat ChatTemplate::render(const Conversation& conversation) const {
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
  Json inputs{conversation.messages, row_variables};
  break_markers(inputs, ends);
  break_markers(inputs, {markers.header});
  const std::string marked = render_text(inputs[0], inputs[1], false);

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
    const size_t length = end_of_first(rest, ends);
    if (length != kNowhere) chat.assistant_spans.push_back({begin, take(length)});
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
  return render_text(conversation.messages, conversation.template_variables, true);
}

}  // namespace onefold
