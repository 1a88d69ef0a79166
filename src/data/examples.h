#pragma once

#include "data/encoder.h"
#include "data/rows.h"

namespace onefold {

constexpr int kIgnoredLabel = -100;
constexpr int64_t kDefaultMaxLength = 8192;

struct ExampleRules {
  BadRows bad_rows = BadRows::kRefuseAndOfferSkip;
  bool split_turns = false;  // one example for each trained turn, ending with that turn
};

// Every row, in any supported format.
std::vector<Example> encode_examples(const std::vector<Row>& rows, const Encoder& encoder,
                                     const ExampleRules& rules);

// Drops and counts the examples that are too long or have nothing to train. Refuses if none is left, or if
// the default length limit costs more than 5% of them.
void keep_trainable(std::vector<Example>& examples, std::optional<int64_t> max_length);

// Changes with any token or mask.
std::string fingerprint(const std::vector<Example>& examples);

}  // namespace onefold
