#pragma once

#include "base/json.h"

namespace onefold {

enum class CallSyntax : uint8_t {
  kNone,
  kHermes,  // <tool_call>{"name": N, "arguments": {...}}</tool_call>
  kXml,     // <tool_call><function=N><parameter=K>V</parameter></function></tool_call>
  kGlm,     // <tool_call>N<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>
  kLlama,   // the whole turn is {"name": N, "parameters": {...}}
};

constexpr const char* kCallStart = "<tool_call>";
constexpr const char* kCallEnd = "</tool_call>";

struct ToolCall {
  bool operator==(const ToolCall&) const = default;

  std::string name;
  std::string arguments;  // a JSON object, as text, so that no number is rounded
};

// Whether JSON from a model or a client nests so deeply, or has so large an object, that it could stall the
// engine.
bool is_too_intricate(std::string_view json);

// From the way in which a template has printed a call of `name`.
CallSyntax syntax_of(std::string_view printed, const std::string& name);

// `body` is what stands between a call's delimiters. XML's and GLM's values are typed by the schemas in
// `tools`. None if it is malformed.
std::optional<ToolCall> parse_call(std::string_view body, CallSyntax syntax, const Json& tools);

}  // namespace onefold
