#pragma once

#include "data/encoder.h"
#include "data/records.h"

namespace onefold {

constexpr int64_t kDefaultMaxLength = 8192;

struct ExampleRules {
  bool split_turns = false;  // one example for each trained turn, ending with that turn
  std::string trained_tokens = "assistant";
  std::optional<int64_t> cut_at;
};

// A row in any supported format.
std::vector<Example> examples_of(Fields& row, const Encoder& encoder, const ExampleRules& rules);

// Counts the rows that are too long.
class LengthLimit {
 public:
  explicit LengthLimit(std::optional<int64_t> max_length) : max_length_(max_length) {}

  bool admits(const Example& example);
  // Warns of them. Refuses if that has left no row, or if the default limit costs more than 5% of them.
  void report(bool is_none_left) const;

 private:
  int64_t limit() const { return max_length_.value_or(kDefaultMaxLength); }

  std::optional<int64_t> max_length_;
  int64_t rows_ = 0;
  int64_t too_long_ = 0;
  int64_t longest_ = 0;
  bool is_sized_up_ = false;
};

// Drops and counts the examples that are too long or have nothing to train. Refuses if none is left.
void keep_trainable(Records<Example>& examples, std::optional<int64_t> max_length);

// Quoted, and abridged to fit a line or two.
std::string trained_text(const Example& example, const Encoder& encoder);

// Changes with any token or mask.
std::string fingerprint(const Records<Example>& examples);

}  // namespace onefold
