#include "chat/tool_calls.h"

#include <algorithm>

#include "base/text.h"

namespace onefold {
namespace {

// Discarded if it is no JSON.
Json parsed(std::string_view text) {
  return Json::parse(nests_too_deeply(text) ? "" : text, nullptr, /*allow_exceptions=*/false);
}

// The text of a member of a valid JSON object.
std::string_view member_text(std::string_view object, const std::string& key) {
  std::string_view found;
  size_t start = 1;
  size_t colon = kNowhere;
  int64_t depth = 0;
  bool is_in_string = false;
  for (size_t at = 0; at < object.size(); ++at) {
    const char letter = object[at];
    if (letter == '"') is_in_string = !is_in_string;
    if (is_in_string) {
      at += letter == '\\' ? 1 : 0;
      continue;
    }
    if (depth == 1 && letter == ':') colon = at;
    if (depth == 1 && (letter == ',' || letter == '}') && colon != kNowhere) {
      if (parsed(object.substr(start, colon - start)) == key)
        found = object.substr(colon + 1, at - colon - 1);
      start = at + 1;
    }
    if (letter == '{' || letter == '[') ++depth;
    if (letter == '}' || letter == ']') --depth;
  }
  return trimmed(found);
}

std::optional<ToolCall> parse_json_call(std::string_view body, const std::string& arguments_key) {
  const Json call = parsed(body);
  const Json& arguments = member(call, arguments_key);
  if (!member(call, "name").is_string()) return std::nullopt;
  if (arguments.is_object()) return ToolCall{call["name"], std::string(member_text(body, arguments_key))};
  if (arguments.is_string() && parsed(arguments.get<std::string>()).is_object())
    return ToolCall{call["name"], arguments};
  return std::nullopt;
}

bool allows_type(const Json& schema, const char* type) {
  const Json& stated = member(schema, "type");
  const Json& choices = member(schema, "anyOf");
  return std::ranges::any_of(stated, [&](const Json& one) { return one == type; }) ||
         std::ranges::any_of(choices, [&](const Json& choice) { return member(choice, "type") == type; });
}

const Json& schema_of(const Json& tools, const std::string& function, const std::string& parameter) {
  static const Json kNoSchema;
  for (const Json& tool : tools) {
    const Json& described = member(tool, "function").is_object() ? tool["function"] : tool;
    if (member(described, "name") == function)
      return member(member(member(described, "parameters"), "properties"), parameter);
  }
  return kNoSchema;
}

// The template prints scalars as Python does. What does not fit its type stays text, for the tool to judge.
std::string as_json_value(std::string_view value, const Json& schema) {
  const bool is_text =
      allows_type(schema, "string") || !(schema.contains("type") || schema.contains("anyOf"));
  const std::string word = lowercased(trimmed(value));
  const bool may_be_null = !is_text || member(schema, "nullable") == true || allows_type(schema, "null");
  if (may_be_null && (value == "None" || value == "null")) return "null";
  if (is_text) return to_text(value);
  if (word == "true" || word == "false") return word;
  return parsed(value).is_discarded() ? to_text(value) : std::string(trimmed(value));
}

// Takes `<tag=NAME>` off the text, and returns the name.
std::optional<std::string> take_tag(std::string_view& text, std::string_view opening) {
  const size_t end = text.find('>');
  if (!text.starts_with(opening) || end == kNowhere) return std::nullopt;
  std::string name(trimmed(text.substr(opening.size(), end - opening.size())));
  text.remove_prefix(end + 1);
  return name;
}

std::optional<ToolCall> parse_xml_call(std::string_view body, const Json& tools) {
  constexpr std::string_view kParameterEnd = "</parameter>";
  constexpr std::string_view kFunctionEnd = "</function>";
  const std::optional<std::string> name = take_tag(body, "<function=");
  if (!name) return std::nullopt;
  std::vector<std::string> members;
  for (body = trimmed(body); body != kFunctionEnd;) {
    const std::optional<std::string> parameter = take_tag(body, "<parameter=");
    if (!parameter) return std::nullopt;
    // A value may quote the tag that ends it.
    size_t end = body.find(kParameterEnd);
    std::string_view rest;
    for (; end != kNowhere; end = body.find(kParameterEnd, end + 1)) {
      rest = trimmed(body.substr(end + kParameterEnd.size()));
      if (rest == kFunctionEnd || rest.starts_with("<parameter=")) break;
    }
    if (end == kNowhere) return std::nullopt;
    // One newline a side is the template's. Any more belong to the value, which may be code.
    std::string_view value = body.substr(0, end);
    if (value.starts_with('\n')) value.remove_prefix(1);
    if (value.ends_with('\n')) value.remove_suffix(1);
    members.push_back(to_text(*parameter) + ": " + as_json_value(value, schema_of(tools, *name, *parameter)));
    body = rest;
  }
  return ToolCall{*name, "{" + joined(members, ", ") + "}"};
}

}  // namespace

CallSyntax syntax_of(std::string_view printed, const std::string& name) {
  const auto has = [&](const std::string& part) { return printed.find(part) != kNowhere; };
  if (has(kCallStart) && has("<function=" + name + ">")) return CallSyntax::kXml;
  if (!has(to_text(name))) return CallSyntax::kNone;
  if (has(kCallStart) && has(R"("arguments")")) return CallSyntax::kHermes;
  return has(R"("parameters")") ? CallSyntax::kLlama : CallSyntax::kNone;
}

std::optional<ToolCall> parse_call(std::string_view body, CallSyntax syntax, const Json& tools) {
  const std::string text = as_valid_utf8(trimmed(body));
  if (syntax == CallSyntax::kXml) return parse_xml_call(text, tools);
  return parse_json_call(text, syntax == CallSyntax::kLlama ? "parameters" : "arguments");
}

}  // namespace onefold
