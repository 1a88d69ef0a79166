#include "ops/rows.h"

namespace onefold::ops {

Tensor embedding(const Weight& table, const Tensor& tokens) {
  Tensor output = table.value.index_select(0, tokens);
  output.requires_grad_(c10::GradMode::is_enabled());
  if (output.requires_grad() && table.trainable()) {
    output.register_hook([sum = table.gradient, tokens](const Tensor& gradient) {
      sum.index_add_(0, tokens, gradient.to(at::kFloat));
    });
  }
  return output;
}

Tensor gather_rows(const Tensor& input, const Tensor& rows) {
  return with_gradient(
      {input}, [&] { return Forward{input.index_select(0, rows), {}}; },
      [rows, shape = input.sizes().vec()](const Tensors& /*saved*/, const Tensor& gradient) -> Tensors {
        const Tensor sum = gradient.new_zeros(shape, at::kFloat);
        return {sum.index_add_(0, rows, gradient.to(at::kFloat)).to(gradient.scalar_type())};
      });
}

}  // namespace onefold::ops
