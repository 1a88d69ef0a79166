#pragma once

#include "model/feed_forward.h"

namespace onefold {

// The ends of the names of the two parameters that hold a layer's routed experts.
constexpr std::string_view kExpertsGateAndUp = ".experts.gate_up_proj";  // [experts, 2 x width, hidden]
constexpr std::string_view kExpertsDown = ".experts.down_proj";          // [experts, hidden, width]

// Routed experts, whole ones on each rank of an expert group, and any shared expert.
class MixtureOfExperts final : public Branch {
 public:
  MixtureOfExperts(const Blueprint& blueprint, const std::string& module, int64_t index);
  Tensor operator()(const Tensor& input, const Pass& pass) const override;

 private:
  Tensor decode(const Tensor& input, const Pass& pass) const;

  int64_t index_;
  ExpertsSpec sizes_;
  Group group_;
  ops::Weight router_;
  ops::Weight gate_and_up_;
  ops::Weight down_;
  std::optional<FeedForward> shared_;
};

}  // namespace onefold
