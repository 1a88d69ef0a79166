#pragma once

#include "model/layer.h"
#include "ops/rms_norm.h"

namespace onefold {

class RmsNorm {
 public:
  RmsNorm(const Blueprint& blueprint, const std::string& module, int64_t width)
      : zero_centered_(blueprint.spec.zero_centered_norms),
        epsilon_(blueprint.spec.norm_epsilon),
        weight_(blueprint.parameters.add(ParameterSpec{
            module + ".weight", {width}, {}, zero_centered_ ? Initializer::kZeros : Initializer::kOnes})) {}

  Tensor operator()(const Tensor& input) const {
    return (zero_centered_ ? ops::zero_centered_rms_norm : ops::rms_norm)(input, weight_, epsilon_);
  }

 private:
  bool zero_centered_;
  double epsilon_;
  ops::Weight weight_;
};

}  // namespace onefold
