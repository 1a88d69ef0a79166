#pragma once

#include "model/feed_forward.h"
#include "ops/grouped_linear.h"

namespace onefold {

// The ends of the names of the two parameters that hold a layer's routed experts.
constexpr std::string_view kExpertsGateAndUp = ".experts.gate_up_proj";  // [experts, 2 x width, hidden]
constexpr std::string_view kExpertsDown = ".experts.down_proj";          // [experts, hidden, width]

// Whether a parameter, or the module that LoRA knows it as, is one of those.
inline bool holds_experts(std::string_view name) {
  return name.ends_with(kExpertsGateAndUp) || name.ends_with(kExpertsDown);
}

// A matrix for each of a rank's experts, with an adapter for each if LoRA targets them. As in PEFT, those
// have no dropout.
class ExpertMatrices {
 public:
  ExpertMatrices(const Blueprint& blueprint, const std::string& name, int64_t outputs, int64_t inputs);

  Tensor operator()(const Tensor& rows, const Tensor& ends, const AdapterUse& use) const {
    return ops::grouped_linear(rows, weight_, ends, use.enabled ? update_ : ops::GroupedUpdate());
  }
  int64_t count() const { return weight_.value.size(0); }
  // Of some of them.
  Tensor weights(Slice experts) const { return weight_.value.narrow(0, experts.start, experts.length); }
  ExpertUpdate update(Slice experts) const;

 private:
  ops::Weight weight_;
  ops::GroupedUpdate update_;
};

// Routed experts, whole ones on each rank of an expert group, and any shared expert.
class MixtureOfExperts final : public Branch {
 public:
  MixtureOfExperts(const Blueprint& blueprint, const std::string& module, int64_t index);
  static Cost cost(const ModelSpec& spec, const Sharding& sharding);
  Tensor operator()(const Tensor& input, const Pass& pass) const override;

 private:
  // The weights of each token's experts, [own tokens, experts per token].
  Tensor route(const Tensor& input, const Pass& pass) const;
  Tensor decode(const Tensor& input, const Pass& pass) const;

  int64_t index_;
  ExpertsSpec sizes_;
  Group group_;
  ops::Weight router_;
  ops::Weight router_bias_;
  ExpertMatrices gate_and_up_;
  ExpertMatrices down_;
  std::optional<FeedForward> shared_;
};

}  // namespace onefold
