#pragma once

#include "ops/autograd.h"
#include "ops/vocabulary.h"

namespace onefold::ops {

// table [own vocabulary, hidden], tokens [tokens] -> [tokens, hidden], with zeros for other ranks' tokens.
// The autograd graph starts here.
Tensor embedding(const Weight& table, const Tensor& tokens, const VocabularySplit& vocabulary);

// input[rows]. The gradients of a repeated row are summed in fp32.
Tensor gather_rows(const Tensor& input, const Tensor& rows);

// pool[slots] = rows, where the pool's first dimension counts slots. Not differentiable.
void put_rows(const Tensor& pool, const Tensor& slots, const Tensor& rows);

// With zeros added along a dimension, to make `length`.
Tensor padded_to(const Tensor& input, int64_t length, int64_t dimension = 0);

}  // namespace onefold::ops
