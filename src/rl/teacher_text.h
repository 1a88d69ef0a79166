#pragma once

#include "data/prompts.h"
#include "rl/experience.h"

namespace onefold {

// How a teacher reads what its student has sampled: the same ids, after a prompt in its own template.
class TeacherText {
 public:
  // Refuses a teacher with other tokens. `example` is a prompt of the student's.
  TeacherText(const Encoder& student, Encoder teacher, const Prompt& example, bool has_episodes);

  // The student learns to end answers as the teacher does, so its sampler stops on the tokens of both.
  const std::set<TokenId>& stop_tokens() const { return stop_tokens_; }
  // Empty where it is the student's.
  TokenIds prompt_for(const Prompt& prompt) const;
  // A copy for a teacher with a vocabulary of `words`.
  Dealt as_read(Dealt dealt, int64_t words) const;

 private:
  TokenIds in_own_template(const Prompt& prompt) const;

  Encoder encoder_;
  bool has_episodes_;
  std::set<TokenId> stop_tokens_;
  std::optional<TokenId> own_end_;  // where it is not the student's
};

}  // namespace onefold
