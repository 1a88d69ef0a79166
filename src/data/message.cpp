#include "data/message.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "data/keys.h"
#include "data/masks.h"
#include "data/row_checks.h"

namespace onefold {
namespace {

constexpr const char* kCallRole = "tool_call";

std::string role_of(const Json& message, const std::string& where) {
  static const std::map<std::string, std::string> kRoles{{"system", "system"},
                                                         {"developer", "system"},
                                                         {"user", "user"},
                                                         {"human", "user"},
                                                         {"assistant", "assistant"},
                                                         {"gpt", "assistant"},
                                                         {"tool", "tool"},
                                                         {"observation", "tool"},
                                                         {"tool_response", "tool"},
                                                         {"function_call", kCallRole},
                                                         {"tool_call", kCallRole},
                                                         {"bot", "assistant"},
                                                         {"model", "assistant"},
                                                         {"ai", "assistant"},
                                                         {"function", "tool"},
                                                         {"ipython", "tool"},
                                                         {"function_response", "tool"}};
  const Json& role = field(message, has_key(message, "from") ? "from" : "role");
  if (!role.is_string()) reject_row(R"({} has no "role")", where);
  const auto known = kRoles.find(lowercased(trimmed(role.get<std::string>())));
  if (known == kRoles.end())
    reject_row("{} has the role {}, which is not system, user, assistant or tool", where, to_text(role));
  return known->second;
}

// The message, with the keys that we or a template read spelt as usual.
Json with_usual_keys(const Json& given) {
  constexpr std::array kUsual{"role",       "from",          "content",           "value",
                              "tool_calls", "function_call", "reasoning_content", "tool_call_id",
                              "name"};
  Json message = Json::object();
  for (const auto& item : given.items()) {
    const auto* const usual =
        std::ranges::find_if(kUsual, [&](const char* key) { return is_same_key(item.key(), key); });
    message[usual == kUsual.end() ? item.key() : *usual] =
        usual == kUsual.end() ? item.value() : field(given, *usual);
  }
  return message;
}

Json tool_calls_of(const Json& given, const std::string& where) {
  Json calls = given.is_array() ? given : Json::array({given});
  for (Json& call : calls) {
    if (!call.contains("function")) call = {{"type", "function"}, {"function", call}};
    Json& function = call["function"];
    if (!field(function, "name").is_string()) reject_row(R"({} calls a tool with no "name")", where);
    const Json arguments = unwrapped(field(function, "arguments"), where + ".arguments");
    function["name"] = Json(field(function, "name"));
    function["arguments"] = arguments.is_null() ? Json::object() : arguments;
  }
  return calls;
}

// What a message's content holds.
struct Content {
  std::string text;
  std::string reasoning;
  Json calls = Json::array();
  std::vector<ImageSource> images;
};

// TRL's and LLaMA-Factory's parts often have only a type, or other keys that are empty.
Json source_in(const Json& part) {
  for (const char* key : {"image", "image_url", "url", "path", "bytes", "base64"}) {
    if (!is_blank(field(part, key))) return part;
  }
  return field(part, "value");
}

void add_part(const Json& part, const std::string& where, Content& content) {
  if (part.is_string()) {
    content.text += part.get<std::string>();
    return;
  }
  const std::string type = lowercased(to_plain_text(field(part, "type")));
  const Json& value = field(part, field(part, "text").is_null() ? "value" : "text");
  const Json& thought = value.is_null() ? field(part, type) : value;
  if (part.is_object() && !is_left_trained(part, where)) {
    refuse(
        R"({} has a part whose mask or weight is off, with {}; only a whole turn can be left out, with "loss": false)",
        where, key_list(part));
  }
  if (type == "tool_call" && !value.is_null()) {
    for (const Json& call : tool_calls_of(unwrapped(value, where), where)) content.calls.push_back(call);
  } else if (type == "image" || type == "image_url" || type == "input_image") {
    content.text += kImageTag;
    content.images.push_back({source_in(part), where});
  } else if ((type == "reasoning" || type == "thinking") && thought.is_string()) {
    content.reasoning += thought.get<std::string>();
  } else if (value.is_string() && (type == "null" || type.ends_with("text"))) {
    content.text += value.get<std::string>();
  } else {
    reject_row("{} has a part of type {}, and only text and images are read", where,
               to_text(field(part, "type")));
  }
}

Content content_of(const Json& value, const std::string& where) {
  if (value.is_object()) reject_row("{} is an object, not text", where);
  if (!value.is_array()) return {value.is_null() ? "" : to_plain_text(value)};
  Content content;
  for (const Json& part : value) add_part(part, where, content);
  return content;
}

// A template may read them.
void add_other_keys(const Json& given, Json& message) {
  for (const auto& [key, value] : given.items()) {
    const bool consumed = key == "from" || key == "value" || key == "tool_calls" || key == "function_call";
    if (!consumed && !is_mask_key(key) && !value.is_null() && !message.contains(key)) message[key] = value;
  }
}

bool is_trained_turn(const Json& given, bool is_assistant, const std::string& where) {
  // Under the other names, their own stacks read a mask on the assistant's turns only.
  for (const char* key : {"train", "training"}) {
    if (!is_assistant && as_flag(field(given, key)) == true)
      refuse(R"({} has "{}": true, but only the assistant's turns are trained; drop the key)", where, key);
  }
  return is_assistant && is_left_trained(given, where);
}

}  // namespace

Message Message::read(const Json& original, const std::string& where) {
  if (!original.is_object()) reject_row(R"({} is not an object with "role" and "content")", where);
  refuse_media(original, where, /*is_row=*/false);
  const Json given = with_usual_keys(original);
  const std::string role = role_of(given, where);
  const bool is_call = role == kCallRole;
  const bool is_assistant = is_call || role == "assistant";
  const Json& stated = field(given, has_key(given, "value") ? "value" : "content");
  const Json& stated_calls =
      field(given, field(given, "tool_calls").empty() ? "function_call" : "tool_calls");
  const Json calls = unwrapped(is_call ? stated : stated_calls, where);
  if (stated.is_null() && calls.empty()) reject_row(R"({} has no "content")", where);

  Content content = is_call ? Content() : content_of(stated, where + ".content");
  if (!calls.empty()) {
    for (const Json& call : tool_calls_of(calls, where)) content.calls.push_back(call);
  }
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
    if (content.reasoning.empty() && field(given, key).is_string()) content.reasoning = field(given, key);
  }
  if (!is_assistant && (!content.calls.empty() || !content.reasoning.empty()))
    reject_row("{} has reasoning or a tool call, but is no assistant's turn", where);
  if (is_assistant && !content.images.empty())
    reject_row("{} has an image, but is an assistant's turn", where);

  Json message{{"role", is_assistant ? "assistant" : role}, {"content", content.text}};
  if (!content.calls.empty()) message["tool_calls"] = content.calls;
  if (!content.reasoning.empty()) message["reasoning_content"] = content.reasoning;
  add_other_keys(given, message);
  return {std::move(message), is_trained_turn(given, is_assistant, where), is_call,
          std::move(content.images)};
}

bool is_list_of_parts(const Json& value) {
  return std::ranges::all_of(value, [](const Json& part) {
    return has_key(part, "type") && (has_key(part, "text") || has_key(part, "value")) &&
           !has_key(part, "role") && !has_key(part, "from");
  });
}

std::string text_of(const Json& value, const std::string& where) {
  if (value.is_null()) reject_row("the row has no {}", where);
  Content content = content_of(value, where);
  if (!content.reasoning.empty() || !content.calls.empty() || !content.images.empty())
    refuse("{} has reasoning, a tool call or an image; make it a list of messages", where);
  return std::move(content.text);
}

bool is_wrapped_list(const Json& value) {
  return value.is_string() && trimmed(value.get_ref<const std::string&>()).starts_with('[');
}

Json unwrapped(const Json& value, const std::string& where) {
  if (!value.is_string()) return value;
  try {
    return trimmed(value.get<std::string>()).empty() ? Json() : parse_json(value.get<std::string>(), where);
  } catch (const Refusal& error) {
    throw BadRow(error.what());
  }
}

}  // namespace onefold
