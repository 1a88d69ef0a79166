#pragma once

#include "cli/stack.h"

namespace onefold {

// The options of other stacks. Each is honoured under our own name, or has no meaning here, or is refused
// because the job would not be the one that it asks for.
class ForeignOptions {
 public:
  // In samples.
  struct RoundSize {
    int64_t per_round;
    int64_t per_step;
  };

  ForeignOptions() = default;
  explicit ForeignOptions(std::string command) : job_{std::move(command)} {}

  std::vector<std::string> names() const;
  bool knows(const Flag& flag) const;

  void follow_saved_config() { job_.is_on_saved_config = true; }
  // Our own flags for those of one config file or command line. Adds to `problems` what it refuses.
  std::vector<Flag> translate(const std::vector<Flag>& flags, std::vector<std::string>& problems);
  // Once all are translated, and our options have these values: those that depend on others.
  std::vector<Flag> derive(const Json& values);
  // After that. The name is empty for a job of our own.
  std::pair<std::string, StackDefaults> recognise(const Json& values);

  // By transformers' rule and by TRL's. None if the job gives its batch in our own way.
  std::optional<int64_t> batch_size(int64_t replicas) const;
  std::optional<RoundSize> round_size(int64_t replicas, int64_t answers_per_prompt) const;

  // One notice for all that had no meaning.
  void note_ignored() const;
  // Refuses a flag that gives the model another shape than its config does.
  void check_against(const Json& model_config) const;

 private:
  std::optional<int64_t> count_of(std::string_view name) const;

  PastedJob job_;
  std::vector<Flag> ignored_;
  StackDefaults defaults_;
};

}  // namespace onefold
