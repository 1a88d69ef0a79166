#pragma once

#include <array>

#include "base/random.h"
#include "rollout/trajectory.h"
#include "train/shares.h"

namespace onefold {

// The names of what may be known of each sampled token, before the round's first update.
namespace stream {
// The policy's, over the support that was sampled from. A round's first step has none, since its own serve.
constexpr const char* kOldLogprobs = "old_logprobs";
// These three are over the whole vocabulary.
constexpr const char* kOldFullLogprobs = "old_full_logprobs";
constexpr const char* kReferenceLogprobs = "reference_logprobs";
constexpr const char* kTeacherLogprobs = "teacher_logprobs";
// In place of the answer's one.
constexpr const char* kAdvantages = "advantages";

inline constexpr std::array kAll{kOldLogprobs, kOldFullLogprobs, kReferenceLogprobs, kTeacherLogprobs,
                                 kAdvantages};
}  // namespace stream

// A trajectory or one branch of it, as training reads it.
struct Experience {
  static auto fields(auto& self) {
    return std::tie(self.trajectory, self.streams, self.other_branches_targets, self.teacher_prompt);
  }

  // Empty if it has none.
  const std::vector<float>& stream(const std::string& name) const {
    static const std::vector<float> kNone;
    const auto found = streams.find(name);
    return found == streams.end() ? kNone : found->second;
  }

  Sample sample() const {
    return {.tokens = trajectory.tokens,
            .is_target = trajectory.loss_mask,
            .cutoffs = trajectory.cutoffs,
            .routes = trajectory.routes,
            .identity = (RandomKey(trajectory.group) / trajectory.sample).bits32(),
            .images = trajectory.images};
  }

  Trajectory trajectory;
  std::map<std::string, std::vector<float>> streams;  // each has a value for every sampled token
  int64_t other_branches_targets = 0;                 // a mean over its episode divides by these too
  TokenIds teacher_prompt;                            // where a teacher's template renders it otherwise
};

// One replica's share of some samples.
struct Dealt {
  static auto fields(auto& self) { return std::tie(self.experiences, self.pass_sizes); }

  // A view.
  Passes passes() const {
    Passes result{.sizes = pass_sizes};
    std::ranges::transform(experiences, std::back_inserter(result.samples), &Experience::sample);
    return result;
  }

  std::vector<Experience> experiences;
  Shape pass_sizes;
};

}  // namespace onefold
