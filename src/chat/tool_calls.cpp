#include "chat/tool_calls.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/numbers.h"
#include "base/text.h"

namespace onefold {
namespace {

// Discarded if it is no JSON. The library would pass over a byte order mark, and all that follows a NUL.
Json parsed(std::string_view text) {
  const bool is_fit =
      !is_too_intricate(text) && !text.starts_with("\xEF\xBB\xBF") && text.find('\0') == kNowhere;
  return Json::parse(is_fit ? text : "", nullptr, /*allow_exceptions=*/false);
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

// The types that a schema allows; none if it does not say. Its references lead into `root`.
void collect_types(const Json& schema, const Json& root, std::set<std::string>& types, int64_t& visits_left) {
  if (--visits_left < 0) return;
  for (const Json& type : member(schema, "type")) types.insert(to_plain_text(type));
  for (const char* key : {"enum", "const"}) {
    for (const Json& value : member(schema, key)) types.insert(value.type_name());
  }
  if (member(schema, "nullable") == true) types.insert("null");
  if (schema.contains("properties")) types.insert("object");
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& choice : member(schema, key)) collect_types(choice, root, types, visits_left);
  }
  if (!member(schema, "$ref").is_string()) return;
  const std::string name = fs::path(schema["$ref"].get<std::string>()).filename();
  for (const char* key : {"$defs", "definitions"})
    collect_types(member(member(root, key), name), root, types, visits_left);
}

std::set<std::string> types_of(const Json& tools, const std::string& function, const std::string& parameter) {
  std::set<std::string> types;
  int64_t visits_left = 200;  // references may form a loop
  for (const Json& tool : tools) {
    const Json& described = member(tool, "function").is_object() ? tool["function"] : tool;
    const Json& root = member(described, "parameters");
    if (member(described, "name") == function)
      collect_types(member(member(root, "properties"), parameter), root, types, visits_left);
  }
  return types;
}

// The template prints scalars as Python does. What does not fit its type stays text, for the tool to judge.
std::string as_json_value(std::string_view value, const std::set<std::string>& types) {
  const bool is_text = types.empty() || types.contains("string");
  if ((!is_text || types.contains("null")) && (value == "None" || value == "null")) return "null";
  if (is_text) return to_text(value);
  std::string word = lowercased(trimmed(value));
  if (word == "true" || word == "false") return word;
  return parsed(trimmed(value)).is_discarded() ? to_text(value) : std::string(trimmed(value));
}

// Takes `<tag=NAME>` off the text, and returns the name.
std::optional<std::string> take_tag(std::string_view& text, std::string_view opening) {
  const size_t end = text.find('>');
  if (!text.starts_with(opening) || end == kNowhere) return std::nullopt;
  std::string name(trimmed(text.substr(opening.size(), end - opening.size())));
  text.remove_prefix(end + 1);
  return name;
}

// Takes a value and its `closing` tag off the text. A value may quote that tag, so it ends only where the
// `next` opening follows, or nothing but `last`.
std::optional<std::string_view> take_value(std::string_view& text, std::string_view closing,
                                           std::string_view next, std::string_view last) {
  for (size_t end = text.find(closing); end != kNowhere; end = text.find(closing, end + 1)) {
    const std::string_view rest = trimmed(text.substr(end + closing.size()));
    if (rest == last || rest.starts_with(next)) return std::exchange(text, rest).substr(0, end);
  }
  return std::nullopt;
}

std::optional<ToolCall> parse_xml_call(std::string_view body, const Json& tools) {
  constexpr std::string_view kFunctionEnd = "</function>";
  const std::optional<std::string> name = take_tag(body, "<function=");
  if (!name) return std::nullopt;
  std::vector<std::string> members;
  for (body = trimmed(body); body != kFunctionEnd;) {
    const std::optional<std::string> parameter = take_tag(body, "<parameter=");
    if (!parameter) return std::nullopt;
    auto value = take_value(body, "</parameter>", "<parameter=", kFunctionEnd);
    if (!value) return std::nullopt;
    // One newline a side is the template's. Any more belong to the value, which may be code.
    if (value->starts_with('\n')) value->remove_prefix(1);
    if (value->ends_with('\n')) value->remove_suffix(1);
    members.push_back(to_text(*parameter) + ": " + as_json_value(*value, types_of(tools, *name, *parameter)));
  }
  return ToolCall{*name, "{" + joined(members, ", ") + "}"};
}

std::optional<ToolCall> parse_glm_call(std::string_view body, const Json& tools) {
  constexpr std::string_view kKey = "<arg_key>";
  constexpr std::string_view kKeyEnd = "</arg_key>";
  constexpr std::string_view kValue = "<arg_value>";
  constexpr std::string_view kValueEnd = "</arg_value>";
  const size_t name_end = std::min(body.find(kKey), body.size());
  const std::string name(trimmed(body.substr(0, name_end)));
  if (name.empty() || name.find_first_of("<>{} \t\r\n") != kNowhere) return std::nullopt;
  std::vector<std::string> members;
  for (body.remove_prefix(name_end); !body.empty();) {
    const size_t key_end = body.find(kKeyEnd);
    if (key_end == kNowhere) return std::nullopt;
    const std::string key(trimmed(body.substr(kKey.size(), key_end - kKey.size())));
    body = trimmed(body.substr(key_end + kKeyEnd.size()));
    if (!body.starts_with(kValue)) return std::nullopt;
    body.remove_prefix(kValue.size());
    const auto value = take_value(body, kValueEnd, kKey, "");
    if (!value) return std::nullopt;
    members.push_back(to_text(key) + ": " + as_json_value(*value, types_of(tools, name, key)));
  }
  return ToolCall{name, "{" + joined(members, ", ") + "}"};
}

}  // namespace

// An ordered object takes quadratic time to build, and a template indents by depth.
bool is_too_intricate(std::string_view json) {
  constexpr size_t kDeepest = 40;
  constexpr int64_t kMostMembers = 2000;
  Shape members;
  bool is_in_string = false;
  for (size_t at = 0; at < json.size(); ++at) {
    const char letter = json[at];
    if (letter == '"') is_in_string = !is_in_string;
    if (is_in_string) {
      at += letter == '\\' ? 1 : 0;
    } else if (letter == '{' || letter == '[') {
      members.push_back(0);
    } else if (!members.empty() && (letter == '}' || letter == ']')) {
      members.pop_back();
    } else if (!members.empty() && letter == ':' && ++members.back() > kMostMembers) {
      return true;
    }
    if (members.size() > kDeepest) return true;
  }
  return false;
}

CallSyntax syntax_of(std::string_view printed, const std::string& name) {
  const auto has = [&](const std::string& part) { return printed.find(part) != kNowhere; };
  if (has(kCallStart) && has("<function=" + name + ">")) return CallSyntax::kXml;
  if (has(kCallStart + name) && has("<arg_key>")) return CallSyntax::kGlm;
  if (!has(to_text(name))) return CallSyntax::kNone;
  if (has(kCallStart) && has(R"("arguments")")) return CallSyntax::kHermes;
  return has(R"("parameters")") ? CallSyntax::kLlama : CallSyntax::kNone;
}

std::optional<ToolCall> parse_call(std::string_view body, CallSyntax syntax, const Json& tools) {
  const std::string text = as_valid_utf8(trimmed(body));
  if (syntax == CallSyntax::kXml) return parse_xml_call(text, tools);
  if (syntax == CallSyntax::kGlm) return parse_glm_call(text, tools);
  return parse_json_call(text, syntax == CallSyntax::kLlama ? "parameters" : "arguments");
}

}  // namespace onefold
