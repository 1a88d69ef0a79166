#include "preference/reference_scores.h"

namespace onefold {

bool ReferenceScores::has(const Shape& pairs) const {
  return std::ranges::none_of(pairs, [&](int64_t pair) { return std::isnan(scores_[2 * pair]); });
}

std::vector<float> ReferenceScores::of(const Shape& pairs) const {
  std::vector<float> scores;
  for (const int64_t pair : pairs) scores.insert(scores.end(), {scores_[2 * pair], scores_[(2 * pair) + 1]});
  return scores;
}

void ReferenceScores::set(const Shape& pairs, const std::vector<float>& scores) {
  for (size_t side = 0; side < scores.size(); ++side)
    scores_[(2 * pairs[side / 2]) + (side % 2)] = scores[side];
}

StateTensor ReferenceScores::tensor() const {
  return StateTensor::whole(name_, to_tensor(scores_, at::kCPU).view({-1, 2}));
}

void ReferenceScores::restore(const Json& state, const Checkpoint& checkpoint) {
  if (member(state, name_) == data_) scores_ = to_vector<float>(checkpoint.read(name_));
}

}  // namespace onefold
