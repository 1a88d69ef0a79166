#include "data/examples.h"

#include "base/error.h"
#include "base/hash.h"
#include "base/log.h"
#include "data/masks.h"
#include "data/ready_rows.h"
#include "data/row_checks.h"
#include "data/row_images.h"

namespace onefold {
namespace {

Example unless_too_long(const std::function<Example()>& encode) {
  try {
    return encode();
  } catch (const TextTooLong& text) {
    return {.untokenised_length = text.least_tokens};
  }
}

std::vector<Example> one_example_per_turn(const Conversation& conversation, const Encoder& encoder) {
  std::vector<Example> examples;
  for (size_t turn = 0; turn < conversation.size(); ++turn) {
    if (!conversation.trained[turn]) continue;
    Conversation prefix = conversation;
    prefix.keep_first(turn + 1);
    std::fill_n(prefix.trained.begin(), turn, false);
    examples.push_back(unless_too_long([&] { return encoder.conversation(std::move(prefix)); }));
  }
  return examples;
}

std::vector<Example> encode_row(Fields& row, const Encoder& encoder, bool split_turns) {
  if (row.has("input_ids")) {
    refuse_preferences(row, nullptr);
    return {encoder.with_images(ready_example(row, encoder), listed_images(row, encoder.images()),
                                /*are_ready=*/true)};
  }
  // A pair's answers are under keys of its own, so it would be refused for the lack of one.
  const bool is_bare_pair =
      row.has("chosen") && std::ranges::none_of(std::array{"messages", "conversations", "completion",
                                                           "output", "response", "answer"},
                                                [&](const char* key) { return row.has(key); });
  auto conversation = is_bare_pair ? std::nullopt : conversation_of(row);
  refuse_preferences(row, conversation ? &*conversation : nullptr);
  if (conversation) {
    add_images(row, encoder.images(), *conversation);
    std::vector<Example> turns =
        split_turns ? one_example_per_turn(*conversation, encoder) : std::vector<Example>();
    return turns.empty() ? std::vector{unless_too_long([&] { return encoder.conversation(*conversation); })}
                         : turns;
  }
  if (row.has("text"))
    return {unless_too_long([&] { return encoder.text(text_of(row.read("text"), R"("text")")); })};
  reject_row(
      "the row has {}, but needs messages, conversations, instruction and output, query and response, prompt "
      "and completion, question and answer, text, or input_ids",
      key_list(row.row()));
}

// By the masks that are still unread, which must be of the whole row.
bool is_row_trained(Fields& row) {
  bool is_trained = true;
  for (const std::string& key : row.unread()) {
    const std::string name = lowercased(key);
    const Json& value = row.row()[key];
    const bool holds_labels =
        is_same_key(key, "labels") && value.is_array() && std::ranges::count(value, Json(kIgnoredLabel)) > 0;
    const bool is_weight = (name.ends_with("weight") || name.ends_with("weights")) && as_flag(value) != true;
    if (is_mask_key(key) && !value.is_array()) {
      is_trained &= flag_of(row.read(key), to_text(key));
    } else if (is_same_key(key, "masked") && as_flag(value)) {
      is_trained &= !flag_of(row.read(key), to_text(key));
    } else if (is_mask_key(key) || holds_labels) {
      refuse(R"({} needs "input_ids" beside it; to leave a turn out, give it "loss": false)", to_text(key));
    } else if (is_weight ||
               ((name.ends_with("mask") || name.ends_with("masks")) && !is_same_key(key, "attention_mask"))) {
      refuse(
          R"({} may say what is trained; call it "loss_mask" if 1 marks a trained token, or else rename it)",
          to_text(key));
    }
  }
  return is_trained;
}

// From its first target on, or from its start.
void train_the_rest(Example& example, bool from_start) {
  if (!example.has_target()) return;
  bool has_begun = from_start;
  for (size_t i = 0; i < example.tokens.size(); ++i) {
    has_begun |= example.is_target[i] != 0;
    example.is_target[i] = has_begun && !is_mark(example.tokens[i]) ? 1 : 0;
  }
}

// One that would lose part of an image stays whole, and is then too long.
void cut_to(Example& example, int64_t length) {
  if (std::ssize(example.tokens) <= length ||
      (!example.images.empty() && example.images.back().end_token() > length))
    return;
  example.tokens.resize(length);
  example.is_target.resize(length);
  example.was_cut = true;
}

}  // namespace

std::vector<Example> examples_of(Fields& row, const Encoder& encoder, const ExampleRules& rules) {
  refuse_media(row.row(), "the row");
  std::vector<Example> examples = encode_row(row, encoder, rules.split_turns);
  refuse_unread_images(row);
  for (Example& example : examples) {
    if (rules.trained_tokens != "assistant" && !row.has("input_ids"))
      train_the_rest(example, rules.trained_tokens == "all" || !row.has("completion"));
    if (rules.cut_at) cut_to(example, *rules.cut_at);
  }
  if (is_row_trained(row)) return examples;
  for (Example& example : examples) std::ranges::fill(example.is_target, 0);
  return examples;
}

bool LengthLimit::admits(const Example& example) {
  ++rows_;
  longest_ = std::max(longest_, example.length());
  is_sized_up_ |= example.untokenised_length > 0;
  too_long_ += example.length() > limit() ? 1 : 0;
  return example.length() <= limit();
}

void LengthLimit::report(bool is_none_left) const {
  if (too_long_ == 0) return;
  if (is_none_left || (!max_length_ && too_long_ * 20 > rows_)) {
    refuse(
        "--max-length {} would drop {} of {}; the longest has {}{} tokens, so pass a --max-length that you "
        "accept",
        limit(), too_long_, counted(rows_, "row"), is_sized_up_ ? "over " : "", longest_);
  }
  warn("dropped {} of {}: longer than --max-length {}", too_long_, counted(rows_, "row"), limit());
}

void keep_trainable(Records<Example>& examples, std::optional<int64_t> max_length) {
  const int64_t total = examples.size();
  LengthLimit limit(max_length);
  int64_t no_target = 0;
  int64_t lost_reasoning = 0;
  int64_t cut = 0;
  examples.drop_if([&](const Example& example) {
    if (!limit.admits(example)) return true;
    cut += example.was_cut ? 1 : 0;
    no_target += example.has_target() ? 0 : 1;
    lost_reasoning += example.has_target() && example.lost_reasoning ? 1 : 0;
    return !example.has_target();
  });
  limit.report(/*is_none_left=*/examples.empty());
  if (examples.empty())
    refuse("no row has a token to train; each needs an assistant turn, a completion or a label");
  if (cut > 0) warn("cut {} of {} to --max-length, so they lack their end", cut, counted(total, "row"));
  if (no_target > 0) warn("dropped {} of {}: no token to train", no_target, counted(total, "row"));
  if (lost_reasoning > 0) {
    warn(
        "in {} the chat template leaves out an assistant turn's reasoning; --split-turns trains each turn as "
        "the last one, whose reasoning is kept if the model is asked to think",
        counted(lost_reasoning, "row"));
  }
}

std::string trained_text(const Example& example, const Encoder& encoder) {
  TokenIds trained;
  for (size_t i = 1; i < example.tokens.size(); ++i) {
    if (example.is_target[i] != 0) trained.push_back(example.tokens[i]);
  }
  return abridged(to_text(encoder.decode(trained, /*keep_special_tokens=*/true)), 200);
}

std::string fingerprint(const Records<Example>& examples) {
  Checksum checksum;
  examples.each([&](const Example& example) {
    checksum.add(bytes_of(example.tokens)).add(bytes_of(example.is_target));
  });
  return checksum.hex();
}

}  // namespace onefold
