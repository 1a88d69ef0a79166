#pragma once

#include "base/stopwatch.h"
#include "data/prompts.h"
#include "rollout/trajectory.h"

namespace onefold {

// Tells the user what only a round's texts can show. For the leader.
class RoundNotes {
 public:
  using PromptOf = std::function<Prompt(int64_t group)>;

  explicit RoundNotes(std::string label_key) : label_key_(std::move(label_key)) {}

  void add(const std::vector<AnswerGroup>& groups, const PromptOf& prompt_of);

 private:
  void look_for_better_labels(const std::string& reward, const std::vector<AnswerGroup>& groups,
                              const PromptOf& prompt_of) const;

  std::string label_key_;
  int64_t rounds_ = 0;
  Stopwatch since_sample_;
};

}  // namespace onefold
