#include "data/examples.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"

namespace onefold {
namespace {

Example ready_example(const Json& row, const Encoder& encoder) {
  Example example{encoder.ready_ids(row["input_ids"], "input_ids")};
  const Json& labels = member(row, "labels").is_null() ? row["input_ids"] : row["labels"];
  if (!labels.is_array() || labels.size() != example.tokens.size()) {
    refuse(R"("labels" must be a list as long as "input_ids", {})", example.length());
  }
  for (size_t i = 0; i < labels.size(); ++i) {
    const bool ignored = labels[i] == kIgnoredLabel;
    if (!ignored && labels[i] != example.tokens[i]) {
      refuse("labels[{0}] is {1}, but labels are unshifted: it must be input_ids[{0}] or {2}", i,
             to_text(labels[i]), kIgnoredLabel);
    }
    example.is_target.push_back(ignored ? 0 : 1);
  }
  return example;
}

std::vector<Example> one_example_a_turn(const Conversation& conversation, const Encoder& encoder) {
  std::vector<Example> examples;
  for (size_t turn = 0; turn < conversation.size(); ++turn) {
    if (!conversation.trained[turn]) continue;
    Conversation prefix = conversation;
    prefix.keep_first(turn + 1);
    std::fill_n(prefix.trained.begin(), turn, false);
    examples.push_back(encoder.conversation(std::move(prefix)));
  }
  return examples;
}

std::vector<Example> examples_of(const Json& row, const Encoder& encoder, bool split_turns) {
  if (!member(row, "input_ids").is_null()) return {ready_example(row, encoder)};
  if (const auto conversation = conversation_of(row)) {
    std::vector<Example> turns =
        split_turns ? one_example_a_turn(*conversation, encoder) : std::vector<Example>();
    return turns.empty() ? std::vector{encoder.conversation(*conversation)} : turns;
  }
  if (!member(row, "text").is_null()) return {encoder.text(text_of(row["text"], R"("text")"))};
  refuse(
      "the row has {}, but needs messages, conversations, instruction and output, query and response, prompt "
      "and completion, question and answer, text, or input_ids",
      key_list(row));
}

}  // namespace

std::vector<Example> encode_examples(const std::vector<Row>& rows, const Encoder& encoder,
                                     const ExampleRules& rules) {
  std::vector<Example> examples;
  for_each_row(rows, rules.bad_rows, [&](const Json& row, int64_t /*index*/) {
    std::ranges::move(examples_of(row, encoder, rules.split_turns), std::back_inserter(examples));
  });
  return examples;
}

void keep_trainable(std::vector<Example>& examples, std::optional<int64_t> max_length) {
  const int64_t limit = max_length.value_or(kDefaultMaxLength);
  const int64_t total = std::ssize(examples);
  const int64_t longest = std::ranges::max_element(examples, {}, &Example::length)->length();
  const auto drop_if = [&](const auto& predicate) {
    return static_cast<int64_t>(std::erase_if(examples, predicate));
  };
  const int64_t too_long = drop_if([&](const Example& example) { return example.length() > limit; });
  const int64_t no_target = drop_if([](const Example& example) { return !example.has_target(); });

  if (too_long > 0 && (examples.empty() || (!max_length && too_long * 20 > total))) {
    refuse(
        "--max-length {} would drop {} of {}; the longest has {} tokens, so pass a --max-length that you "
        "accept",
        limit, too_long, counted(total, "row"), longest);
  }
  if (examples.empty())
    refuse("no row has a token to train; each needs an assistant turn, a completion or a label");
  if (too_long > 0)
    warn("dropped {} of {}: longer than --max-length {}", too_long, counted(total, "row"), limit);
  if (no_target > 0) warn("dropped {} of {}: no token to train", no_target, counted(total, "row"));
  if (const int64_t count = std::ranges::count_if(examples, &Example::lost_reasoning); count > 0) {
    warn(
        "in {} the chat template leaves out an assistant turn's reasoning; --split-turns trains each turn as "
        "the last one",
        counted(count, "row"));
  }
}

std::string fingerprint(const std::vector<Example>& examples) {
  Checksum checksum;
  for (const Example& example : examples)
    checksum.add(bytes_of(example.tokens)).add(bytes_of(example.is_target));
  return checksum.hex();
}

}  // namespace onefold
