#include "rl/teacher_text.h"

#include "base/error.h"
#include "base/log.h"

namespace onefold {
namespace {

void check_same_tokens(const Encoder& student, const Encoder& teacher) {
  if (!student.has_tokenizer() || !teacher.has_tokenizer()) {
    warn("the teacher's tokens cannot be compared with the student's, since one has no tokenizer.json");
    return;
  }
  const auto ours = student.tokenizer().vocabulary();
  const auto theirs = teacher.tokenizer().vocabulary();
  std::vector<std::pair<std::string, TokenId>> differing;
  std::ranges::set_symmetric_difference(ours, theirs, std::back_inserter(differing));
  if (differing.empty()) return;
  const std::string& token = differing.front().first;
  const auto id_in = [&](const auto& map) {
    return map.contains(token) ? std::to_string(map.at(token)) : "missing";
  };
  refuse(
      "--teacher-model has another vocabulary: the token {} is {} in its tokenizer and {} in the student's; "
      "use a teacher with the same tokenizer, or train with sft on the answers that it generates",
      to_text(token), id_in(theirs), id_in(ours));
}

std::optional<TokenId> end_token_of(const Encoder& encoder) {
  return encoder.has_tokenizer() ? encoder.tokenizer().end_token() : std::nullopt;
}

}  // namespace

TeacherText::TeacherText(const Encoder& student, Encoder teacher, const Prompt& example, bool has_episodes)
    : encoder_(std::move(teacher)), has_episodes_(has_episodes), stop_tokens_(student.stop_tokens()) {
  check_same_tokens(student, encoder_);
  const bool has_other_template = !in_own_template(example).empty();
  const bool ends_turns_otherwise = encoder_.usual_end_token() != student.usual_end_token();
  // A base model often has its instruct model's template, and still ends with a token of its own.
  if (ends_turns_otherwise || end_token_of(encoder_) != end_token_of(student))
    own_end_ = encoder_.usual_end_token();
  if (has_episodes && (has_other_template || ends_turns_otherwise)) {
    refuse(
        "--teacher-model has another {} than the student, and an episode's ids cannot be rendered again; "
        "give both the same one",
        ends_turns_otherwise ? "end token" : "chat template");
  }
  if (has_other_template) note("teacher  has another chat template, and reads each prompt in its own");
  if (own_end_) {
    note("teacher  ends an answer with {}, and the student with another token; either ends one",
         encoder_.has_tokenizer() ? encoder_.decode({&*own_end_, 1}, /*keep_special_tokens=*/true)
                                  : std::to_string(*own_end_));
  }
  stop_tokens_.merge(encoder_.stop_tokens());
}

TokenIds TeacherText::prompt_for(const Prompt& prompt) const {
  return has_episodes_ ? TokenIds() : in_own_template(prompt);
}

TokenIds TeacherText::in_own_template(const Prompt& prompt) const {
  if (encoder_.chat_template() == nullptr || prompt.template_variables.is_null()) return {};
  TokenIds tokens = encoder_.prompt({prompt.messages, prompt.template_variables, prompt.images});
  return tokens == prompt.tokens ? TokenIds() : tokens;
}

Dealt TeacherText::as_read(Dealt dealt, int64_t words) const {
  for (Experience& experience : dealt.experiences) {
    Trajectory& answer = experience.trajectory;
    answer.routes.clear();
    answer.cutoffs.clear();
    if (const TokenIds& prompt = experience.teacher_prompt; !prompt.empty()) {
      const int64_t sampled = std::ssize(answer.logprobs);
      answer.tokens.erase(answer.tokens.begin(), answer.tokens.end() - sampled);
      answer.tokens.insert(answer.tokens.begin(), prompt.begin(), prompt.end());
      answer.loss_mask.assign(prompt.size(), 0);
      answer.loss_mask.resize(answer.tokens.size(), 1);
      answer.images = images_in(answer.tokens, answer.images);
    }
    for (size_t i = 0; i < answer.tokens.size(); ++i) {
      TokenId& token = answer.tokens[i];
      // The teacher judges that a turn ends here, and not the token with which it does.
      if (own_end_ && answer.loss_mask[i] != 0 && stop_tokens_.contains(token)) token = *own_end_;
      // A student may sample from its head's padding, which the teacher need not have.
      token = static_cast<TokenId>(std::min<int64_t>(token, words - 1));
    }
  }
  return dealt;
}

}  // namespace onefold
