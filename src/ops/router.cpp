#include "ops/router.h"

#include "device/backend.h"

namespace onefold::ops {

Tensor router_logits(const Tensor& input, const Weight& weight) {
  const auto& kernel = backend().kernels().router_logits;
  return (kernel ? kernel.run : router_logits_reference)(input, tracked(weight));
}

Tensor router_logits_reference(const Tensor& input, const Tensor& weight) {
  return input.to(at::kFloat).mm(weight.to(at::kFloat).t());
}

}  // namespace onefold::ops
