#include "ops/rows.h"

#include <ATen/ops/cat.h>

namespace onefold::ops {

Tensor embedding(const Weight& table, const Tensor& tokens, const VocabularySplit& vocabulary) {
  const VocabularySplit::Lookup lookup = vocabulary.find(tokens);
  Tensor output = table.value.index_select(0, lookup.index);
  output.requires_grad_(c10::GradMode::is_enabled());
  if (output.requires_grad() && table.trainable()) {
    output.register_hook([sum = table.gradient, rows = lookup.index](const Tensor& gradient) {
      sum.index_add_(0, rows, gradient.to(at::kFloat));
    });
  }
  return lookup.is_foreign.defined() ? output.masked_fill(lookup.is_foreign.unsqueeze(1), 0) : output;
}

Tensor gather_rows(const Tensor& input, const Tensor& rows) {
  return with_gradient(
      {input}, [&] { return Forward{input.index_select(0, rows), {}}; },
      [rows, shape = input.sizes().vec()](const Tensors& /*saved*/, const Tensor& gradient) -> Tensors {
        const Tensor sum = gradient.new_zeros(shape, at::kFloat);
        return {sum.index_add_(0, rows, gradient.to(at::kFloat)).to(gradient.scalar_type())};
      });
}

void put_rows(const Tensor& pool, const Tensor& slots, const Tensor& rows) {
  pool.index_copy_(0, slots.to(at::kLong), rows);
}

Tensor padded_to(const Tensor& input, int64_t length, int64_t dimension) {
  if (input.size(dimension) == length) return input;
  Shape padding = input.sizes().vec();
  padding[dimension] = length - input.size(dimension);
  return at::cat({input, input.new_zeros(padding)}, dimension);
}

}  // namespace onefold::ops
