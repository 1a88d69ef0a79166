#include "backends/cuda/arguments.h"
#include "ops/autograd.h"

namespace onefold::cuda {
namespace {

template <typename T>
LogitRows<T> at_temperature(const Tensor& logits, double temperature) {
  return {dense<T>(logits), logits.size(1), static_cast<float>(1 / temperature)};
}

Tensor own_swiglu(const Tensor& gate_and_up) {
  const Tensor input = gate_and_up.contiguous();
  const int64_t width = input.size(1) / 2;
  const auto forward = [&] {
    const Tensor output = new_output(input, {input.size(0), width});
    with_type_of(input, [&]<typename T> {
      start_blocks(SwiGlu<T>{dense<T>(input), dense<T>(output), width}, input.size(0));
    });
    return ops::Forward{output, {input}};
  };
  return ops::with_gradient({input}, forward, [width](const Tensors& saved, const Tensor& output_gradient) {
    const Tensor gradient = output_gradient.contiguous();
    const Tensor result = new_output(gradient, saved[0].sizes());
    with_type_of(gradient, [&]<typename T> {
      start_blocks(SwiGluGradient<T>{dense<T>(saved[0]), dense<T>(gradient), dense<T>(result), width},
                   gradient.size(0));
    });
    return Tensors{result};
  });
}

Tensor own_rotary(const Tensor& input, const Tensor& cos, const Tensor& sin) {
  const Tensors x{input.stride(2) == 1 ? input : input.contiguous(), cos.contiguous(), sin.contiguous()};
  Tensor output = new_output(input, input.sizes());
  with_type_of(input, [&]<typename T> {
    start_blocks(
        Rotary<T>{first_of<T>(x[0]), dense<T>(x[1]), dense<T>(x[2]), dense<T>(output), x[0].stride(0),
                  x[0].stride(1), extent(input, 1), extent(input, 2), extent(cos, 2) / 2},
        input.size(0));
  });
  return output;
}

Tensor own_token_scores(const Tensor& logits, const Tensor& targets, double temperature) {
  Tensor scores = new_output(logits, {2, logits.size(0)}, at::kFloat);
  with_type_of(logits, [&]<typename T> {
    start_blocks(TokenScores<T>{at_temperature<T>(logits, temperature), dense<int64_t>(targets),
                                dense<float>(scores[0]), dense<float>(scores[1])},
                 logits.size(0));
  });
  return scores;
}

Tensor own_logits_gradient(const Tensor& logits, const Tensor& targets, double temperature,
                           const Tensor& scores, const Tensor& gradients) {
  Tensor result = new_output(logits, logits.sizes());
  with_type_of(logits, [&]<typename T> {
    start_blocks(
        LogitsGradient<T>{at_temperature<T>(logits, temperature), dense<int64_t>(targets),
                          dense<float>(scores), dense<float>(gradients), dense<T>(result), logits.size(0)},
        logits.size(0));
  });
  return result;
}

}  // namespace

void add_training_kernels(Kernels& kernels) {
  kernels.swiglu = {kOwnKernelName, own_swiglu};
  kernels.rotary = {kOwnKernelName, own_rotary};
  kernels.token_scores = {kOwnKernelName, own_token_scores};
  kernels.logits_gradient = {kOwnKernelName, own_logits_gradient};
}

}  // namespace onefold::cuda
