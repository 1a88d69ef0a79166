#include "backends/fused_adamw.h"

#include <ATen/ops/_fused_adamw.h>

namespace onefold {

void fused_adamw(const AdamWTensors& tensors, const AdamWStep& step) {
  const Tensor& any = tensors.weights.front();
  const Tensors step_numbers(tensors.weights.size(), any.new_full({}, step.number));
  const Tensor gradient_divisor = any.new_full({}, 1 / step.gradient_scale);
  at::_fused_adamw_(tensors.weights, tensors.gradients, tensors.first_moments, tensors.second_moments,
                    /*max_exp_avg_sqs=*/{}, step_numbers, step.lr, step.beta1, step.beta2, step.weight_decay,
                    step.epsilon, /*amsgrad=*/false, /*maximize=*/false, gradient_divisor);
}

}  // namespace onefold
