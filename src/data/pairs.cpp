#include "data/pairs.h"

#include <ranges>

#include "base/error.h"
#include "base/hash.h"
#include "data/examples.h"
#include "data/row_checks.h"
#include "data/row_images.h"

namespace onefold {
namespace {

constexpr std::array kChosenKeys{"chosen_ids", "chosen", "chosen_messages", "chosen_response"};
constexpr std::array kRejectedKeys{"rejected_ids", "rejected", "rejected_messages", "rejected_response"};
constexpr std::array kContextKeys{"messages", "conversations", "instruction", "prompt",
                                  "question", "query",         "input"};

[[noreturn]] void reject_equal_answers() { reject_row("the chosen and the rejected answer are the same"); }
[[noreturn]] void reject_empty_answer(bool is_chosen) {
  reject_row("the {} answer is empty", is_chosen ? "chosen" : "rejected");
}

// Up to the user's last turn. None where the answers bring their own.
std::optional<Conversation> context_of(Fields& row) {
  const std::string key = first_present(row.row(), kContextKeys);
  if (key.empty()) return std::nullopt;
  Conversation context(row);
  if (key == "messages" || key == "conversations") {
    context.add(unwrapped(row.read(key), to_text(key)), key, "user");
    if (context.size() > 1 && context.is_assistant(context.size() - 1))
      context.keep_first(context.size() - 1);
  } else {
    context.add_question(row, key);
  }
  context.trained.assign(context.size(), false);
  return context;
}

Conversation side_of(Fields& row, const std::string& key, const std::optional<Conversation>& context) {
  if (key.empty()) {
    // ms-swift's rows are those of SFT, with the rejected answer beside them.
    std::optional<Conversation> whole = conversation_of(row);
    if (!whole || !whole->is_assistant(whole->size() - 1)) reject_row(R"(the row has no "chosen" answer)");
    return std::move(*whole);
  }
  const Json value = row.read(key).is_object() ? Json::array({row.read(key)}) : row.read(key);
  const bool has_messages = value.is_array() && !value.empty() && !is_list_of_parts(value);
  const bool is_whole = has_messages && Message::read(value[0], key + "[0]").value["role"] != "assistant";
  if (!is_whole && !context) reject_row(R"("{}" is an answer, and the row has no "prompt")", key);
  Conversation side = is_whole || !context ? Conversation(row) : *context;
  side.add(value, key, "assistant");
  return side;
}

// Only what follows the turns that both have is trained.
void leave_answers(Conversation& chosen, Conversation& rejected, bool needs_one_prompt) {
  size_t common = 0;
  const auto is_same_turn = [&](size_t turn) { return chosen.messages[turn] == rejected.messages[turn]; };
  while (common < std::min(chosen.size(), rejected.size()) && is_same_turn(common)) ++common;
  const auto images_of_prompt = [&](Conversation side) {
    side.keep_first(common);
    std::vector<uint64_t> digests;
    for (const Image& image : side.images) digests.push_back(image.digest);
    return digests;
  };
  const bool has_images = !chosen.images.empty() || !rejected.images.empty();
  if (has_images && images_of_prompt(chosen) != images_of_prompt(rejected))
    reject_row("the two answers have different images in their prompts");
  if (chosen.messages == rejected.messages) reject_equal_answers();
  for (Conversation* side : {&chosen, &rejected}) {
    std::fill_n(side->trained.begin(), common, false);
    bool says_something = false;
    for (size_t turn = common; turn < side->size(); ++turn) {
      const Json& message = side->messages[turn];
      says_something |= side->trained[turn] && (!trimmed(message["content"].get<std::string>()).empty() ||
                                                message.contains("tool_calls"));
    }
    if (!says_something) reject_empty_answer(side == &chosen);
    if (needs_one_prompt && !side->is_assistant(common))
      reject_row("the two answers have different prompts, from message {} on", common + 1);
  }
}

// What the template prints after the last turn counts too, as it does in other trainers.
Example answer_of(const Conversation& side, const Encoder& encoder) {
  Example example = encoder.conversation(side);
  for (uint8_t& is_target : example.is_target | std::views::reverse) {
    if (!side.trained.back() || std::exchange(is_target, 1) != 0) break;
  }
  return example;
}

// Two whole texts, whose prompt is the start that they share.
Pair pair_of_texts(const std::string& chosen, const std::string& rejected, const Encoder& encoder,
                   bool needs_prompt) {
  if (chosen == rejected) reject_equal_answers();
  auto common = static_cast<size_t>(std::ranges::mismatch(chosen, rejected).in1 - chosen.begin());
  if (!needs_prompt) common = 0;
  while (common > 0 && is_continuation_byte(chosen[common])) --common;
  // One text may end within the other's word, as "1" does in "12".
  const std::string& longer = chosen.size() > rejected.size() ? chosen : rejected;
  const auto is_alphanumeric = [&](size_t at) {
    return std::isalnum(static_cast<unsigned char>(longer[at])) != 0;
  };
  if (common == std::min(chosen.size(), rejected.size()) && is_alphanumeric(common)) {
    while (common > 0 && is_alphanumeric(common - 1)) --common;
  }
  if (common > 0 && chosen[common - 1] == ' ') --common;
  if (common == 0 && needs_prompt)
    reject_row(R"(the row has no "prompt", and its two texts do not start alike)");
  for (const std::string* text : {&chosen, &rejected}) {
    if (trimmed(std::string_view(*text).substr(common)).empty()) reject_empty_answer(text == &chosen);
  }
  const std::string prompt = chosen.substr(0, common);
  return {encoder.exchange(prompt, chosen.substr(common)), encoder.exchange(prompt, rejected.substr(common))};
}

Example side_of_ids(Fields& row, const std::string& key, const Encoder& encoder, bool needs_prompt) {
  Example side;
  if (needs_prompt || row.has("prompt_ids"))
    side.tokens = encoder.ready_ids(row.read("prompt_ids"), "prompt_ids");
  if (needs_prompt && side.tokens.empty()) reject_row("the prompt is empty");
  side.is_target.resize(side.tokens.size(), 0);
  const TokenIds answer = encoder.ready_ids(row.read(key), key);
  if (answer.empty()) reject_empty_answer(key == "chosen_ids");
  side.tokens.insert(side.tokens.end(), answer.begin(), answer.end());
  side.is_target.resize(side.tokens.size(), 1);
  return encoder.with_images(std::move(side), listed_images(row, encoder.images()), /*are_ready=*/true);
}

Pair encode_pair(Fields& row, const Encoder& encoder, bool scores_whole) {
  const std::string chosen_key = first_present(row.row(), kChosenKeys);
  const std::string rejected_key = first_present(row.row(), kRejectedKeys);
  if (rejected_key.empty()) {
    if (has_key(row.row(), "rejected") || has_key(row.row(), "rejected_response")) reject_empty_answer(false);
    reject_row(R"(the row has {}, but a pair needs "chosen" and "rejected", or "rejected_response")",
               key_list(row.row()));
  }
  if (rejected_key == "rejected_ids") {
    return {side_of_ids(row, "chosen_ids", encoder, !scores_whole),
            side_of_ids(row, "rejected_ids", encoder, !scores_whole)};
  }
  const std::optional<Conversation> context = context_of(row);
  if (!context && !chosen_key.empty() && row.read(chosen_key).is_string() &&
      row.read(rejected_key).is_string())
    return pair_of_texts(row.read(chosen_key), row.read(rejected_key), encoder, !scores_whole);

  Conversation chosen = side_of(row, chosen_key, context);
  Conversation rejected = side_of(row, rejected_key, context);
  for (Conversation* side : {&chosen, &rejected}) add_images(row, encoder.images(), *side);
  leave_answers(chosen, rejected, !scores_whole);
  if (scores_whole) return {encoder.transcript(chosen), encoder.transcript(rejected)};
  return {answer_of(chosen, encoder), answer_of(rejected, encoder)};
}

double margin_of(Fields& row) {
  if (is_blank(row.read("margin"))) return 0;
  const Json margin = Json::parse(to_plain_text(row.read("margin")), nullptr, /*allow_exceptions=*/false);
  if (!margin.is_number()) reject_row(R"("margin" is not a number)");
  return margin;
}

}  // namespace

Example scored_at_end(Example example, std::optional<TokenId> padding) {
  TokenIds& tokens = example.tokens;
  while (tokens.size() > 1 && tokens.back() == padding) tokens.pop_back();
  tokens.push_back(0);
  example.is_target.assign(tokens.size(), 0);
  example.is_target.back() = 1;
  return example;
}

bool is_pair(const Json& row) {
  return std::ranges::any_of(kRejectedKeys, [&](const char* key) { return !is_blank(field(row, key)); });
}

Pair pair_of(Fields& row, const Encoder& encoder, const PairRules& rules) {
  refuse_media(row.row(), "the row");
  refuse_weights(row.row(), "pair", "drop the key");
  const double margin = rules.scores_whole ? margin_of(row) : 0;
  Pair pair;
  try {
    pair = encode_pair(row, encoder, rules.scores_whole);
  } catch (const TextTooLong& text) {
    return {{.untokenised_length = text.least_tokens}};
  }
  refuse_unread_images(row);
  if (rules.scores_whole) {
    pair = {scored_at_end(pair.chosen, rules.padding), scored_at_end(pair.rejected, rules.padding), margin};
  }
  if (pair.chosen.tokens == pair.rejected.tokens) reject_equal_answers();
  if (!pair.chosen.has_target() || !pair.rejected.has_target())
    reject_empty_answer(!pair.chosen.has_target());
  return pair;
}

void keep_trainable(Records<Pair>& pairs, std::optional<int64_t> max_length) {
  LengthLimit limit(max_length);
  pairs.drop_if([&](const Pair& pair) {
    return !limit.admits(pair.chosen.length() > pair.rejected.length() ? pair.chosen : pair.rejected);
  });
  limit.report(/*is_none_left=*/pairs.empty());
}

std::string fingerprint(const Records<Pair>& pairs) {
  Checksum checksum;
  pairs.each([&](const Pair& pair) {
    for (const Example* side : {&pair.chosen, &pair.rejected})
      checksum.add(bytes_of(side->tokens)).add(bytes_of(side->is_target));
    checksum.add(formatted("{}", pair.margin));
  });
  return checksum.hex();
}

}  // namespace onefold
