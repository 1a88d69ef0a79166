#pragma once

#include "ops/autograd.h"

namespace onefold::ops {

// table [vocabulary, hidden], tokens [tokens] -> [tokens, hidden]. The autograd graph starts here.
Tensor embedding(const Weight& table, const Tensor& tokens);

// input[rows]. The gradients of a repeated row are summed in fp32.
Tensor gather_rows(const Tensor& input, const Tensor& rows);

}  // namespace onefold::ops
