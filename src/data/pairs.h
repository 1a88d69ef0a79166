#pragma once

#include "data/encoder.h"
#include "data/records.h"

namespace onefold {

// Two answers, of which the first is preferred.
struct Pair {
  static auto fields(auto& self) { return std::tie(self.chosen, self.rejected, self.margin, self.row); }
  int64_t length() const { return std::max(chosen.length(), rejected.length()); }

  Example chosen;
  Example rejected;
  double margin = 0;  // by which a reward model is to tell them apart
  int64_t row = 0;
};

struct PairRules {
  // For a reward model each side is read whole, and its one target is predicted by the token that is scored.
  bool scores_whole = false;
  std::optional<TokenId> padding;
};

// As such a side.
Example scored_at_end(Example example, std::optional<TokenId> padding);

bool is_pair(const Json& row);
// A row in TRL's, ms-swift's or LLaMA-Factory's format.
Pair pair_of(Fields& row, const Encoder& encoder, const PairRules& rules);

// As for examples.
void keep_trainable(Records<Pair>& pairs, std::optional<int64_t> max_length);
std::string fingerprint(const Records<Pair>& pairs);

}  // namespace onefold
