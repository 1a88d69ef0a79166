#pragma once

#include "device/recurrent_layout.h"

namespace onefold::ops {

// SiLU of a depthwise causal convolution that never reads across sequences.
// input [tokens, channels], weight [channels, 1, width] -> [tokens, channels].
// Without `windows` [sequences, width - 1, channels] every sequence but a branch starts here. With them, it
// goes on from there, they are updated in place, and there is no gradient.
Tensor causal_conv(const Tensor& input, const Tensor& weight, const ConvLayout& layout,
                   const Tensor& windows = {});

// `rows` has the tokens' and may have the windows', which are otherwise zero.
Tensor convolve_reference(const Tensor& rows, const Tensor& weight, const ConvLayout& layout);
// Of what each place has read, as [tokens and windows, channels]; and of the weight, in fp32.
Tensors conv_gradients_reference(const Tensor& input, const Tensor& weight, const ConvLayout& layout,
                                 const Tensor& output_gradient);

}  // namespace onefold::ops
