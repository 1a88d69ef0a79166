#include "chat/api_request.h"

#include <algorithm>

#include "data/message.h"

namespace onefold {
namespace {

// The fields of a request, of which each may be taken once. A null is as good as none.
class RequestFields {
 public:
  explicit RequestFields(Json fields) : fields_(std::move(fields)) {
    if (!fields_.is_object()) refuse("the request is no JSON object");
  }

  Json take(const std::string& name) {
    Json value = member(fields_, name);
    fields_.erase(name);
    return value;
  }

  bool flag(const std::string& name, bool fallback = false) {
    const Json value = take(name);
    if (!value.is_null() && !value.is_boolean()) refuse(R"("{}" must be true or false)", name);
    return value.is_null() ? fallback : value.get<bool>();
  }

  std::optional<double> number(const std::string& name, double least, double most) {
    const Json value = take(name);
    if (value.is_null()) return std::nullopt;
    if (!value.is_number() || value < least || value > most)
      refuse(R"("{}" must be a number from {} to {})", name, least, most);
    return value.get<double>();
  }

  std::optional<int64_t> integer(const std::string& name, int64_t least) {
    constexpr double kMost = 2e9;
    const std::optional<double> value = number(name, static_cast<double>(least), kMost);
    if (value && *value != std::floor(*value)) refuse(R"("{}" must be a whole number)", name);
    return value ? std::optional<int64_t>(std::llround(*value)) : std::nullopt;
  }

  void refuse_the_rest() {
    static const Json kNeutral = Json::parse(R"({
        "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "logit_bias": {}, "min_p": 0,
        "min_tokens": 0, "top_logprobs": 0, "best_of": 1, "echo": false, "suffix": "", "modalities": ["text"],
        "response_format": {"type": "text"}, "stop_token_ids": [], "add_generation_prompt": true,
        "continue_final_message": false, "skip_special_tokens": true, "include_stop_str_in_output": false})");
    for (const std::string& name : split_words("model user metadata store service_tier safety_identifier "
                                               "prompt_cache_key prompt_cache_retention"))
      fields_.erase(name);
    for (const auto& [name, value] : fields_.items()) {
      if (value.is_null() || value == member(kNeutral, name)) continue;
      refuse("{} is not supported{}; leave it out", to_text(name),
             kNeutral.contains(name) ? " other than as " + to_text(kNeutral[name]) : "");
    }
  }

 private:
  Json fields_;
};

std::vector<std::string> stop_strings_of(const Json& given) {
  constexpr size_t kMost = 32;
  constexpr size_t kLongest = 256;
  const auto is_fit = [](const Json& stop) {
    return stop.is_string() && !stop.get<std::string>().empty() && stop.get<std::string>().size() <= kLongest;
  };
  if (given.is_string() && given.get<std::string>().empty()) return {};
  if (given.is_object() || given.size() > kMost || !std::ranges::all_of(given, is_fit))
    refuse(R"("stop" must be a string or up to {} of them, each of 1 to {} bytes)", kMost, kLongest);
  return {given.begin(), given.end()};
}

void check_is_plain(const std::string& json) {
  if (is_too_intricate(json))
    refuse("the request nests too deeply, or has an object with too many keys; simplify it");
}

// A call's arguments are JSON within a string.
void check_calls_are_plain(const Json& calls) {
  if (calls.is_string()) check_is_plain(calls);
  if (!calls.is_structured()) return;
  for (const Json& part : calls) check_calls_are_plain(part);
}

void read_messages(const Json& given, ApiRequest& request) {
  if (!given.is_array() || given.empty()) refuse(R"("messages" must be a list with at least one message)");
  request.prompt = Json::array();
  request.image_parts.clear();
  for (const Json& message : given) {
    for (const char* key : {"tool_calls", "function_call"}) check_calls_are_plain(field(message, key));
    Message read = Message::read(message, formatted("messages[{}]", request.prompt.size()));
    request.prompt.push_back(std::move(read.value));
    std::ranges::move(read.image_parts, std::back_inserter(request.image_parts));
  }
}

void read_chat(RequestFields& fields, const Dialogue& dialogue, ApiRequest& request) {
  Json messages = fields.take("messages");
  read_messages(messages, request);
  // Only a part is an image. A tag that the text spells stays text.
  if (!request.image_parts.empty()) {
    break_markers(messages, {std::string(kImageTag)});
    read_messages(messages, request);
  }
  if (const Json variables = fields.take("chat_template_kwargs"); !variables.is_null()) {
    if (!variables.is_object()) refuse(R"("chat_template_kwargs" must be an object)");
    request.variables = variables;
  }
  const Json tools = fields.take("tools");
  const Json choice = fields.take("tool_choice");
  if (!choice.is_null() && choice != "auto" && choice != "none")
    refuse(R"("tool_choice" cannot force a call; use "auto" or "none")");
  request.allows_parallel_calls = fields.flag("parallel_tool_calls", /*fallback=*/true);
  request.with_logprobs = fields.flag("logprobs");
  if (tools.empty()) return;
  const auto is_function = [](const Json& tool) {
    return member(member(tool, "function"), "name").is_string();
  };
  if (!tools.is_array() || !std::ranges::all_of(tools, is_function))
    refuse(R"("tools" must be a list of {{"type": "function", "function": {{"name": ...}}}})");
  constexpr size_t kMostBytesOfTools = size_t{1} << 20U;
  if (to_text(tools).size() > kMostBytesOfTools) refuse(R"("tools" have over 1 MiB; send fewer)");
  dialogue.check_has_tools();
  request.variables["tools"] = tools;
  if (choice != "none") request.reading.tools = tools;
}

void read_completion(RequestFields& fields, ApiRequest& request) {
  constexpr int64_t kUsualTokens = 16;
  request.prompt = fields.take("prompt");
  if (request.prompt.is_array() && request.prompt.size() == 1 && !request.prompt[0].is_number())
    request.prompt = Json(request.prompt[0]);
  if (!request.prompt.is_string() &&
      !(request.prompt.is_array() && std::ranges::all_of(request.prompt, &Json::is_number)))
    refuse(R"("prompt" must be one string, or one list of token ids; send a request for each prompt)");
  request.max_tokens = request.max_tokens.value_or(kUsualTokens);
  const Json logprobs = fields.take("logprobs");
  request.with_logprobs = logprobs == 0 || logprobs == 1 || logprobs == true;
  if (!request.with_logprobs && !logprobs.is_null() && logprobs != false)
    refuse(R"("logprobs" must be 0 or 1, since only the sampled token's is known)");
}

}  // namespace

ApiRequest ApiRequest::parse(const std::string& body, bool is_chat, const Dialogue& dialogue) {
  check_is_plain(body);
  RequestFields fields(parse_json(body, "the request"));
  ApiRequest request{.reading = {.is_chat = is_chat, .stop_strings = stop_strings_of(fields.take("stop"))}};
  constexpr double kColdest = 1e-5;
  constexpr double kLeastTopP = 1e-9;
  const double temperature = fields.number("temperature", 0, 100).value_or(1);
  request.rule = {temperature < kColdest ? 0 : temperature,
                  std::max(kLeastTopP, fields.number("top_p", 0, 1).value_or(1)),
                  fields.integer("top_k", -1).value_or(0)};
  request.max_tokens = fields.integer("max_tokens", 1);
  if (const auto newer = fields.integer("max_completion_tokens", 1)) request.max_tokens = newer;
  if (const Json seed = fields.take("seed"); !seed.is_null()) {
    if (!seed.is_number_integer()) refuse(R"("seed" must be a whole number)");
    request.seed = seed.get<int64_t>();
  }
  request.choices = fields.integer("n", 1).value_or(1);
  request.ignores_stop_tokens = fields.flag("ignore_eos");
  request.streams = fields.flag("stream");
  request.streams_usage = member(fields.take("stream_options"), "include_usage") == true;
  request.with_token_ids = fields.flag("return_token_ids");
  if (is_chat) {
    read_chat(fields, dialogue, request);
  } else {
    read_completion(fields, request);
  }
  fields.refuse_the_rest();
  return request;
}

std::vector<std::string> ApiRequest::stop_strings() const {
  std::vector<std::string> stops = reading.stop_strings;
  if (!allows_parallel_calls && !reading.tools.empty()) stops.emplace_back(kCallEnd);
  return stops;
}

TokenIds ApiRequest::prompt_tokens(const Dialogue& dialogue, const Images& images) const {
  const Encoder& encoder = dialogue.encoder();
  TokenIds tokens;
  if (reading.is_chat) {
    Json messages = prompt;
    if (!encoder.default_system().empty() && messages[0]["role"] != "system")
      messages.insert(messages.begin(), Json{{"role", "system"}, {"content", encoder.default_system()}});
    tokens = dialogue.opening(messages, variables, images);
  } else {
    tokens = prompt.is_string() ? encoder.encode_plain(prompt).ids : encoder.ready_ids(prompt, "prompt");
  }
  if (tokens.empty()) refuse("the prompt is empty");
  return tokens;
}

}  // namespace onefold
