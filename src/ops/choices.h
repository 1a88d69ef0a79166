#pragma once

#include "base/tensor.h"

namespace onefold::ops {

// Between tokens and the rows of their chosen experts. places [tokens, experts per token], int32, has each
// choice's row, and names every row once. Every sum is in fp32 and has a fixed order.

// [tokens, hidden] -> [rows, hidden]. `token_of_row` says the same as `places`, the other way round.
Tensor repeat_for_choices(const Tensor& tokens, const Tensor& token_of_row, const Tensor& places);

// rows [rows, hidden], weights like places, fp32 -> the weighted sums [tokens, hidden].
Tensor sum_choices(const Tensor& rows, const Tensor& places, const Tensor& weights);

// Without weights, a plain sum.
Tensor sum_choices_reference(const Tensor& rows, const Tensor& places, const Tensor& weights);
// Of the rows and the weights.
Tensors choice_gradients_reference(const Tensor& rows, const Tensor& places, const Tensor& weights,
                                   const Tensor& output_gradient);

// int64 -> int32
Tensor inverse_permutation(const Tensor& permutation);

}  // namespace onefold::ops
