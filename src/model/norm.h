#pragma once

#include "model/layer.h"
#include "ops/rms_norm.h"
#include "ops/step.h"

namespace onefold {

// In a decode step, a branch is added by the norm that follows it.
struct Residual {
  Tensor stream;
  Tensor branch;
};

class RmsNorm {
 public:
  RmsNorm(const Blueprint& blueprint, const std::string& module, int64_t width,
          std::optional<double> epsilon = {})
      : zero_centered_(blueprint.spec.zero_centered_norms),
        epsilon_(epsilon.value_or(blueprint.spec.norm_epsilon)),
        weight_(blueprint.parameters.add(ParameterSpec{
            module + ".weight", {width}, {}, zero_centered_ ? Initializer::kZeros : Initializer::kOnes})) {}

  // Of each value, for the backward pass. A fused norm keeps only its input.
  static int64_t kept_bytes(const ModelSpec& spec, const Sharding& sharding) {
    return spec.zero_centered_norms ? kFp32Bytes : sharding.element_size;
  }

  NormWeight weight() const { return {ops::tracked(weight_), epsilon_, zero_centered_}; }
  Tensor operator()(const Tensor& input) const { return ops::rms_norm(input, weight()); }
  // Adds the branch to the stream, and returns the norm of that.
  Tensor operator()(Residual& residual) const {
    const Tensors sum_and_norm = ops::add_norm(residual.stream, residual.branch, weight());
    residual.stream = sum_and_norm[0];
    return sum_and_norm[1];
  }

 private:
  bool zero_centered_;
  double epsilon_;
  ops::Weight weight_;
};

}  // namespace onefold
