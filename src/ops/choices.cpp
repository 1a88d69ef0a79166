#include "ops/choices.h"

#include <ATen/ops/arange.h>

#include "device/backend.h"
#include "ops/autograd.h"

namespace onefold::ops {
namespace {

// [tokens, experts per token, hidden]
Tensor rows_by_token(const Tensor& rows, const Tensor& places) {
  return rows.index_select(0, places.flatten()).view({places.size(0), places.size(1), rows.size(1)});
}

Tensor summed(const Tensor& rows, const Tensor& places, const Tensor& weights) {
  return backend().kernels().sum_choices.or_else(sum_choices_reference)(rows.contiguous(), places, weights);
}

}  // namespace

Tensor repeat_for_choices(const Tensor& tokens, const Tensor& token_of_row, const Tensor& places) {
  return with_gradient(
      {tokens}, [&] { return Forward{tokens.index_select(0, token_of_row), {}}; },
      [places](const Tensors& /*saved*/, const Tensor& gradient) {
        return Tensors{summed(gradient, places, {})};
      });
}

Tensor sum_choices(const Tensor& rows, const Tensor& places, const Tensor& weights) {
  const Tensors inputs{rows, weights.contiguous()};
  return with_gradient(
      inputs, [&] { return Forward{summed(rows, places, inputs[1]), inputs}; },
      [places](const Tensors& saved, const Tensor& gradient) {
        return backend().kernels().choice_gradients.or_else(choice_gradients_reference)(
            saved[0], places, saved[1], gradient.contiguous());
      });
}

Tensor sum_choices_reference(const Tensor& rows, const Tensor& places, const Tensor& weights) {
  const Tensor terms = rows_by_token(rows, places);
  return (weights.defined() ? terms * weights.unsqueeze(2) : terms)
      .sum(1, /*keepdim=*/false, at::kFloat)
      .to(rows.scalar_type());
}

Tensors choice_gradients_reference(const Tensor& rows, const Tensor& places, const Tensor& weights,
                                   const Tensor& output_gradient) {
  const Tensor of_sums = output_gradient.to(at::kFloat).unsqueeze(1);
  const Tensor of_weights = (rows_by_token(rows, places) * of_sums).sum(2);
  const Tensor of_terms = (of_sums * weights.unsqueeze(2)).to(rows.scalar_type()).flatten(0, 1);
  return {of_terms.index_select(0, inverse_permutation(places.flatten().to(at::kLong))), of_weights};
}

// The values are not int64, which Ascend would scatter on its slow general cores.
Tensor inverse_permutation(const Tensor& permutation) {
  const Tensor places = at::arange(permutation.size(0), permutation.options().dtype(at::kInt));
  return places.new_empty(places.sizes()).scatter_(0, permutation, places);
}

}  // namespace onefold::ops
