#pragma once

#include "checkpoint/checkpoint.h"

namespace onefold {

// The starting model's summed log-probs of a data set's answers. A checkpoint keeps them.
class ReferenceScores {
 public:
  // `data` is the pairs' fingerprint.
  ReferenceScores(std::string name, int64_t pairs, std::string data)
      : name_("reference/" + std::move(name)), data_(std::move(data)), scores_(2 * pairs, NAN) {}

  bool has(const Shape& pairs) const;
  // Two a pair.
  std::vector<float> of(const Shape& pairs) const;
  void set(const Shape& pairs, const std::vector<float>& scores);

  void describe(Json& state) const { state[name_] = data_; }
  StateTensor tensor() const;
  // Unless they were of other data.
  void restore(const Json& state, const Checkpoint& checkpoint);

 private:
  std::string name_;
  std::string data_;
  std::vector<float> scores_;  // NaN for a pair that no step uses
};

}  // namespace onefold
