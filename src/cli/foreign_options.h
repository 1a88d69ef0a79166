#pragma once

#include "base/json.h"
#include "cli/flag.h"

namespace onefold {

// The options of Megatron, ms-swift, slime and Relax. Each is honoured under our own name, or has no meaning
// here, or is refused because the job would not be the one that it asks for.
class ForeignOptions {
 public:
  static std::vector<std::string> names();

  // Our own flags for these. Names that are not in the table pass through.
  std::vector<Flag> translate(std::string_view command, const std::vector<Flag>& flags);

  // All flags so far, before translation.
  const std::vector<Flag>& typed() const { return typed_; }
  // By transformers' and ms-swift's rule. None if the job gives its batch in our own way.
  std::optional<int64_t> batch_size(int64_t replicas, bool is_swift_sft) const;

  // One notice for all that had no meaning.
  void note_meaningless() const;
  // Refuses a flag that gives the model another shape than its config does.
  void check_against(const Json& model_config) const;

 private:
  std::vector<Flag> typed_;
  std::vector<Flag> meaningless_;
};

}  // namespace onefold
