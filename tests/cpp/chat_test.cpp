#include "byte_tokenizer.h"
#include "chat/turn_reader.h"
#include "support.h"

namespace onefold::testing {
namespace {

class ChatTest : public CpuTest {
 protected:
  // In `text`, a | breaks up the delimiter in which it stands, so that it is spelled in ordinary tokens.
  static Turn read(const std::string& form, const std::string& text, const std::string& context = "") {
    const Encoder encoder = ByteTokenizer::encoder(form);
    const Dialogue dialogue(encoder);
    TurnReader reader(dialogue, encoder.rendered(context), {.tools = tools()});
    reader.add(encoder.rendered(replaced(text, "|", kBreak)));
    return reader.read(/*is_whole=*/true);
  }

  static Json tools() {
    return Json::parse(
        R"([{"function": {"name": "f", "parameters": {"properties": {"code": {"type": "string"},
        "n": {"type": "integer"}, "on": {"type": "boolean"}, "all": {"type": ["array", "null"]},
        "at": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": {"oneOf": [{"type": "object"}]}}}}}])");
  }

  using Calls = std::vector<ToolCall>;
  static constexpr const char* kXmlForm = "<tool_call><function=NAME>ARGUMENTS</function></tool_call>";
  static constexpr const char* kLlamaForm = R"({"name": "NAME", "parameters": ARGUMENTS})";
};

TEST_F(ChatTest, HermesCallsKeepTheirNumbersAndMayQuoteTheirDelimiter) {
  const std::string arguments = R"({"n": 123456789012345678901234567890, "code": "\"}, </tool_call>"})";
  const Turn turn =
      read(kHermesForm, "So:\n<tool_call>\n{\"arguments\": " + arguments + R"(, "name": "f"})" +
                            R"(</tool_call> <tool_call>{"name": "g", "arguments": "{}"}</tool_call>)");
  EXPECT_EQ(turn.content, "So:");
  EXPECT_EQ(turn.calls, (Calls{{"f", arguments}, {"g", "{}"}}));
}

TEST_F(ChatTest, WhatIsMalformedSpelledOutOrOnlyThoughtIsNoCall) {
  const std::string call = R"({"name": "f", "arguments": {}})";
  for (const std::string& text :
       {"<tool|_call>" + call + "</tool|_call>", "<tool_call>" + call, "<tool_call>" + call + "x</tool_call>",
        std::string(R"(<tool_call>{"name": "f", "arguments": 1}</tool_call>)"),
        "<tool_call>\xEF\xBB\xBF" + call + "</tool_call>", "<tool_call>" + call + '\0' + "x</tool_call>",
        "<tool_call>" + std::string(5000, '[') + "</tool_call>"}) {
    EXPECT_TRUE(read(kHermesForm, text).calls.empty()) << text;
    EXPECT_EQ(read(kHermesForm, text).content, replaced(text, "|", ""));
  }
  const std::string whole = "<tool_call>" + call + "</tool_call>";
  EXPECT_TRUE(read(kHermesForm, "<think>" + whole + "</th|ink>" + whole).calls.empty());
  const Turn turn = read(kHermesForm, whole + "\n</think>\n\nYes." + whole, "assistant\n<think>\n");
  EXPECT_EQ(std::tie(turn.reasoning, turn.content, turn.calls),
            std::tuple(whole, "Yes.", Calls{{"f", "{}"}}));
}

TEST_F(ChatTest, GlmValuesAreTypedByTheSchemaAndKeepTheirSpaces) {
  const std::string form = "<tool_call>NAME<arg_key>ARGUMENTS</tool_call>";
  const Turn turn =
      read(form,
           "<tool_call>f\n<arg_key>code</arg_key>\n<arg_value>\n x = '</arg_value>' </arg_value>\n"
           "<arg_key>n</arg_key><arg_value>12</arg_value></tool_call><tool_call>g</tool_call>");
  EXPECT_EQ(turn.calls, (Calls{{"f", R"({"code": "\n x = '</arg_value>' ", "n": 12})"}, {"g", "{}"}}));
  for (const char* body :
       {"", "two words", R"({"name":"f"})", "f<arg_key>n</arg_key>", "f<arg_key>n<arg_value>1</arg_value>",
        "f<arg_key>n</arg_key><arg_value>1", "f<arg_key>n</arg_key><arg_value>1</arg_value>x"})
    EXPECT_TRUE(read(form, formatted("<tool_call>{}</tool_call>", body)).calls.empty()) << body;
}

TEST_F(ChatTest, XmlValuesAreTypedByTheSchemaAndLoseOneNewlineASide) {
  const Turn turn =
      read(kXmlForm,
           "<tool_call>\n<function=f>\n<parameter=code>\n\n  x = '</parameter>'\n\n</parameter>\n"
           "<parameter=n>\n12\n</parameter>\n<parameter=on>\nTrue\n</parameter>\n"
           "<parameter=all>\n[1, "
           "2]\n</parameter>\n<parameter=other>\n7\n</parameter><parameter=at>{}</parameter>\n</function>\n</"
           "tool_call>");
  ASSERT_EQ(turn.calls.size(), 1);
  EXPECT_EQ(Json::parse(turn.calls[0].arguments), (Json{{"code", "\n  x = '</parameter>'\n"},
                                                        {"n", 12},
                                                        {"on", true},
                                                        {"all", {1, 2}},
                                                        {"other", "7"},
                                                        {"at", Json::object()}}));
}

TEST_F(ChatTest, ALlamaCallIsTheWholeTurn) {
  const std::string call = R"({"name": "f", "parameters": {"n": 1}})";
  EXPECT_EQ(read(kLlamaForm, " " + call).calls, (Calls{{"f", R"({"n": 1})"}}));
  EXPECT_TRUE(read(kLlamaForm, "Say " + call).calls.empty());
  EXPECT_EQ(read(kLlamaForm, R"({"name": "Ann"})").content, R"({"name": "Ann"})");
}

TEST_F(ChatTest, AStreamNeverTakesBackWhatItHasSaid) {
  const std::vector<std::string> pieces{R"({"name": "f", "arguments": {}})",
                                        R"({"name": "f", "parameters": {}})", "<thi"};
  TokenIds choices{'a', 'b', ' ', '\n', 0xC3, 0xA9, 0xE2, 0x82, 0xAC, 0xF0};
  for (TokenId id = ByteTokenizer::kThink; id < ByteTokenizer::kFirstPiece + 3; ++id) choices.push_back(id);
  size_t calls = 0;
  for (int trial = 0; trial < 6000; ++trial) {
    const Encoder encoder = ByteTokenizer::encoder(trial % 3 == 0 ? kLlamaForm : kHermesForm, pieces);
    const Dialogue dialogue(encoder);
    TurnReader reader(dialogue, {}, {trial % 5 > 0, trial % 4 > 0 ? tools() : Json(), {"ab", "a \n"}});
    Turn before;
    std::string streamed;
    for (int64_t left = between(1, 12); left > 0; --left) {
      reader.add({&choices[between(0, std::ssize(choices) - 1)], 1});
      const Turn now = reader.read(/*is_whole=*/left == 1);
      ASSERT_TRUE(now.content.starts_with(before.content) && now.reasoning.starts_with(before.reasoning));
      streamed += as_valid_utf8(now.content.substr(before.content.size()));
      before = now;
    }
    ASSERT_EQ(streamed, as_valid_utf8(before.content));
    ASSERT_TRUE(!before.calls.empty() || streamed.find("ab") == kNowhere);
    calls += before.calls.size();
  }
  EXPECT_GT(calls, 5);
}

}  // namespace
}  // namespace onefold::testing
